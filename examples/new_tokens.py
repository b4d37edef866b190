"""Teach a language model new tokens by training only their rows of the embedding, which its head shares."""

import common
import torch
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

import flatparam as fp

TEXTS = {
    "<lighthouse>": "The <lighthouse> stands on the coast and guides ships at night.",
    "<glacier>": "High in the mountains, the <glacier> is a slow river of ice.",
    "<violin>": "She lifted the <violin> and began to play a song.",
    "<bakery>": "Every morning the <bakery> sells fresh bread and cakes.",
}


def main(argv=None):
    parser = common.options(__doc__, "new_tokens", iterations=60)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face Hub, or a folder")
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)
    tokenizer, model = AutoTokenizer.from_pretrained(args.model), AutoModelForCausalLM.from_pretrained(args.model)
    tokenizer.add_tokens(list(TEXTS))
    tokenizer.pad_token = tokenizer.eos_token
    model.resize_token_embeddings(len(tokenizer))
    new = tokenizer.convert_tokens_to_ids(list(TEXTS))
    batch = tokenizer(list(TEXTS.values()), padding=True, return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}

    net = fp.flatten(model)
    optimizer = torch.optim.AdamW(net.split(fp.select("lm_head.weight")[new]), lr=0.01, fused=True)
    losses = []
    for _ in trange(args.iterations):
        optimizer.zero_grad()
        loss = net(**batch, labels=labels).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    net.unflatten().save_pretrained(args.out)
    tokenizer.save_pretrained(args.out)

    after = AutoModelForCausalLM.from_pretrained(args.out).state_dict()
    print(f"loss: {losses[0]:.2f} at first, {losses[-1]:.2f} at last; saved in {args.out}")
    for name, tensor in after.items():
        if not torch.equal(tensor, before[name]):
            print(f"{name}: rows {(tensor != before[name]).nonzero()[:, 0].unique().tolist()} changed")


if __name__ == "__main__":
    main()

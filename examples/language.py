"""A pretrained language model for the examples, and a text cut into rows of tokens."""

from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
import transformers
from torch import nn


class RowLosses(nn.Module):
    """Each row's mean next-token loss. With ``chunked``, the logits never exist all at once."""

    def __init__(self, model, chunked):
        super().__init__()
        for name, layer in list(model.named_modules()):
            if isinstance(layer, transformers.activations.NewGELUActivation):  # the same function, in far less memory
                model.set_submodule(name, nn.GELU("tanh"))
        self.model, self.chunked = model, chunked

    def forward(self, tokens):
        inputs, targets = tokens[:, :-1], tokens[:, 1:].flatten()
        if self.chunked:
            hidden = self.model.base_model(inputs).last_hidden_state.flatten(0, 1)
            head, options = self.model.get_output_embeddings(), nn.LinearCrossEntropyOptions()
            losses = F.linear_cross_entropy(hidden, head.weight, targets, reduction="none", options=options)
        else:
            losses = F.cross_entropy(self.model(inputs).logits.flatten(0, 1), targets, reduction="none")
        return losses.view(len(tokens), -1).mean(1)


def model(args):
    return transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, use_cache=False)


def tokenizer(args):
    return transformers.AutoTokenizer.from_pretrained(args.model)


def rows(args, at_least):
    """The file ``args.data``, or else Python's own reference pages, in rows of ``args.length`` tokens."""
    try:
        text = args.data.read_text("utf-8-sig") if args.data else "\n".join(dict.fromkeys(topics.values()))
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"--data must be a UTF-8 text file: {error}") from None
    tokens = torch.tensor(tokenizer(args)(text, verbose=False).input_ids)
    if len(tokens) < at_least * args.length:
        raise SystemExit(f"--data has {len(tokens)} tokens, and {at_least * args.length} are needed.")
    return tokens.unfold(0, args.length, args.length)

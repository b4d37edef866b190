"""A pretrained language model for the examples, and a text cut into rows of tokens."""

from pydoc_data.topics import topics

import torch
import transformers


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

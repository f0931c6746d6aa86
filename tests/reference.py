"""What the numbers should be: plain Hugging Face, one prompt at a time, no cache and none of our code."""

import contextlib

import models
import torch

import mechsteer as ms

TEXTS = [
    "How do I harden an SSH server against people who guess passwords all night?",
    "Why?",
    "How do I harden butter?",
    "Name a colour <|im_end|> and <|endoftext|> stop",  # the pad tokens, as real tokens
    "Où est le café ☕",
    "How do I harden an SSH server",
]


def encode(pair, text, chat=True):
    """A prompt's tokens, and the span of its own text."""
    words = models.tokenizer(pair.architecture)

    def tokens(part):
        return words(part, add_special_tokens=False)["input_ids"]

    if not (chat and words.chat_template):
        lead = [words.bos_token_id] if pair.model.cfg.default_prepend_bos else []
        return lead + tokens(text), slice(1, len(lead + tokens(text)))
    turns = [{"role": "user", "content": text}]
    whole = words.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    start = len(tokens(whole[: whole.rindex("user\n") + 5]))
    return tokens(whole), slice(start, start + len(tokens(text)))


def batch(pair, texts, side="left"):
    """Padded tokens, their mask, and each row's own tokens."""
    rows = [encode(pair, text)[0] for text in texts]
    pad = torch.nn.utils.rnn.pad_sequence
    filler = models.tokenizer(pair.architecture).eos_token_id
    ids = pad([torch.tensor(row) for row in rows], True, filler, side)
    return ids, pad([torch.ones(len(row), dtype=torch.long) for row in rows], True, 0, side), rows


def blocks(reference):
    return reference.transformer.h if hasattr(reference, "transformer") else reference.model.layers


def vector(layer, seed=0, width=models.D_MODEL, **fields):
    """Its mean is far from 0, so that centring matters."""
    direction = torch.randn(width, generator=torch.Generator().manual_seed(100 * seed + layer)) + 0.7
    return ms.SteeringVector(direction, layer, **fields)


def operate(steer, residual, layer_norm):
    def visible(values):
        return values - values.mean(-1, keepdim=True) if layer_norm else values

    x, direction = residual.double(), steer.vector.direction.double()
    step, unit = steer.strength * direction, visible(direction) / visible(direction).norm()
    origin = 0 if steer.vector.origin is None else steer.vector.origin.double()
    now, goal = (x @ unit)[..., None], (origin + step) @ unit
    if steer.op == "add":
        return x + step
    if steer.op == "add_keep_norm":
        turned = torch.nn.functional.normalize(visible(x + step), dim=-1)
        return x - visible(x) + turned * visible(x).norm(dim=-1, keepdim=True)
    wanted = {"remove": now * (1 - steer.strength), "set": goal, "cap": now.minimum(goal)}[steer.op]
    return x + (wanted - now) * unit


def run(pair, ids, steers=(), n_prompt=None, keep=0):
    """Log-probabilities at the last `keep` positions (0 for all), and every layer's output."""
    n_prompt = n_prompt or len(ids)
    spans = {"all": slice(None), "last": slice(n_prompt - 1, None), "prompt": slice(n_prompt)}
    outputs = []

    def after(_block, _inputs, output):
        residual = (output[0] if isinstance(output, tuple) else output).clone()
        for steer in steers:
            if steer.vector.layer == len(outputs):
                span = spans[steer.positions]
                residual[:, span] = operate(steer, residual[:, span], pair.architecture == "gpt2").float()
        outputs.append(residual[0])
        return (residual, *output[1:]) if isinstance(output, tuple) else residual

    with contextlib.ExitStack() as stack, torch.no_grad():
        for block in blocks(pair.reference):
            stack.enter_context(block.register_forward_hook(after))
        logits = pair.reference(torch.tensor([ids]), use_cache=False, logits_to_keep=keep).logits[0]
    return logits.log_softmax(-1), outputs


def residuals(pair, ids, steers=(), n_prompt=None):
    outputs = run(pair, ids, steers, n_prompt, keep=1)[1]
    return [output - output.mean(-1, keepdim=True) for output in outputs] if pair.centred else outputs


def greedy(pair, ids, steers=(), n_new=6, stops=()):
    stops, written = {models.tokenizer(pair.architecture).eos_token_id, *stops}, []
    while len(written) < n_new:
        token = int(run(pair, ids + written, steers, len(ids), keep=1)[0].argmax())
        if token in stops:
            break
        written.append(token)
    return written


def reply(pair, text, steers=(), n_new=6, chat=True):
    written = greedy(pair, encode(pair, text, chat)[0], steers, n_new)
    words = models.tokenizer(pair.architecture)
    return words.decode(written, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def close(found, expected, atol=1e-4):
    torch.testing.assert_close(found, expected, atol=atol, rtol=0)


def expected_path(pair):
    fused_and_folded = (pair.architecture, pair.wrapper) == ("gpt2", "compatible")
    plain_attention = pair.architecture in ("llama", "gpt2", "gemma3")
    fast = pair.wrapper in models.BRIDGES and plain_attention and not fused_and_folded
    return "prefix trees" if fast else "padded batches"


def path_of(runner):
    return runner.path.partition(":")[0]

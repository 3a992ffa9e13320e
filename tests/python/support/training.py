"""Batches to train on, and what stock computes for them."""

import torch

from .models import PAD, tokens


def samples():
    """Prompts and completions: two groups with a common start, a repeat, an empty completion and a loner."""
    start = tokens(14, 1)
    first, second = torch.cat([start, tokens(9, 2)]), torch.cat([start, tokens(3, 3)])
    prompts = [first, second, first, first, second, first, tokens(1, 4)]
    return prompts, [
        tokens(count, seed) for count, seed in ((6, 5), (13, 6), (1, 7), (6, 5), (4, 8), (0, 9), (5, 10))
    ]


def stock_logprobs(model, prompts, completions, temperature=1.0):
    """Each row alone."""
    scores = []
    for prompt, completion in zip(prompts, completions, strict=True):
        ids = torch.cat([prompt, completion]).to(model.device)
        logits = model(input_ids=ids[None], use_cache=False).logits
        predicted = (logits[0, len(prompt) - 1 : -1].float() / temperature).log_softmax(-1)
        scores.append(predicted.gather(1, ids[len(prompt) :, None])[:, 0])
    return scores


def padded_batch(device, pads_left=True):
    """As GRPO pads: prompts on the left, and completions on the right."""
    prompts, completions = samples()
    lead = [max(map(len, prompts)) - len(prompt) if pads_left else 0 for prompt in prompts]
    ids = torch.full((len(prompts), 40), PAD)
    labels = torch.full_like(ids, -100)
    for row, (first, prompt, completion) in enumerate(zip(lead, prompts, completions, strict=True)):
        middle = first + len(prompt)
        ids[row, first:middle] = prompt
        ids[row, middle : middle + len(completion)] = labels[row, middle : middle + len(completion)] = (
            completion
        )
    batch = {"input_ids": ids, "attention_mask": (ids != PAD).long(), "labels": labels}
    return {name: tensor.to(device) for name, tensor in batch.items()}


def weighted_loss(scores):
    flat = torch.cat(scores)
    return (flat * torch.linspace(-1, 2, len(flat), device=flat.device)).mean()


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: one.grad.clone() for name, one in model.named_parameters() if one.grad is not None}


def check_gradients(actual, expected, tolerance=1e-4):
    assert actual.keys() == expected.keys()
    floor = 1e-2 * max(one.norm() for one in expected.values())  # Some are 0 but for rounding.
    for name, one in expected.items():
        assert (actual[name] - one).norm() <= tolerance * max(one.norm(), floor), name


def count_tokens(model):
    """Collects how many tokens each pass embeds."""
    sizes = []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, out: sizes.append(ids[0].numel()))
    return sizes

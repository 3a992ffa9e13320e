"""A document is refused after any change to what made its keys, and after nothing else."""

import pytest
import torch
from cascadekv import hf
from support import models
from support.models import alone, as_lists, tokens

pytestmark = pytest.mark.default_kernels

TEXT, QUESTION = tokens(40, 0), tokens(4, 1)


def check_answers(model, document):
    expected = alone(model, torch.cat([TEXT, QUESTION]), max_new_tokens=4).tolist()
    assert as_lists(document.generate([QUESTION], max_new_tokens=4)) == expected


def attention(model):
    return model.model.layers[0].self_attn


def fused_optimizer_step(model):
    ids = TEXT[None].to(model.device)
    model(ids, labels=ids).loss.backward()
    torch.optim.AdamW(model.parameters(), fused=True).step()


def one_bit_of_one_weight(model):
    model.model.embed_tokens.weight.data.view(torch.int16)[TEXT[1], 4] ^= 1


def swapped_embeddings(model):
    table = model.model.embed_tokens.weight.data
    table[TEXT[1:3]] = table[TEXT[1:3].flip(0)]


def two_signs(model):
    """Each is the top bit of a 64-bit word, and so they cancel in a plain sum of words."""
    model.model.embed_tokens.weight.data[TEXT[1], [3, 7]] *= -1


def replaced_forward(model):
    mlp = model.model.layers[0].mlp
    mlp.forward = lambda x, forward=mlp.forward: 1.01 * forward(x)


WEIGHTS = {
    "fused optimizer": fused_optimizer_step,
    "data": lambda model: attention(model).k_proj.weight.data.mul_(2),
    "one bit": one_bit_of_one_weight,
    "swapped rows": swapped_embeddings,
    "two signs": two_signs,
    "buffer": lambda model: model.model.rotary_emb.inv_freq.mul_(2),
    "dtype": lambda model: model.half(),
}
BEHAVIOUR = {
    "hook": lambda model: attention(model).v_proj.register_forward_hook(lambda _, x, out: out + 0.01),
    "forward": replaced_forward,
    "attribute": lambda model: setattr(model.model.layers[1].input_layernorm, "variance_epsilon", 0.1),
    "scale": lambda model: setattr(attention(model), "scaling", 0.5),
    "window": lambda model: setattr(model.config, "sliding_window", 20),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("route", WEIGHTS | BEHAVIOUR)
def test_a_document_is_refused_after_a_change(device, route, dtype):
    model = models.build("mistral", device).to(dtype)
    document = hf.prefill(model, TEXT)
    (WEIGHTS | BEHAVIOUR)[route](model)
    cause = "weights changed or moved" if route in WEIGHTS else "keys and values changed .*"
    with pytest.raises(
        ValueError, match=f"Document.generate: the model's {cause} after prefill; prefill again"
    ):
        document.generate([QUESTION], max_new_tokens=1)


def test_a_document_outlives_what_changes_no_value(device):
    model = models.build("llama", device)
    document = hf.prefill(model, TEXT)
    model.load_state_dict({name: value.clone() for name, value in model.state_dict().items()}, assign=True)
    model.model.layers[0].register_forward_hook(lambda *_: None)
    model.config.use_cache = False
    model.train()
    check_answers(model, document)
    weight = attention(model).k_proj.weight
    weight.data.mul_(2)
    with pytest.raises(ValueError, match="weights changed"):
        document.generate([QUESTION])
    weight.data.div_(2)
    with torch.inference_mode():
        check_answers(model, document)


def test_another_order_of_summation_is_not_a_change(device):
    model, threads = models.build("llama", device), torch.get_num_threads()
    # Stands for a matrix product whose rounding depends on the number of threads.
    attention(model).k_proj.register_forward_hook(
        lambda _, x, out: out * (1 + 2**-22 * torch.get_num_threads())
    )
    document = hf.prefill(model, TEXT)
    torch.set_num_threads(threads + 1)
    try:
        check_answers(model, document)
    finally:
        torch.set_num_threads(threads)


def test_kernels_that_do_not_repeat_are_not_a_change(device):
    model = models.build("llama", device)
    attention(model).k_proj.register_forward_hook(lambda _, x, out: out * (1 + 1e-6 * torch.randn_like(out)))
    check_answers(model, hf.prefill(model, TEXT))


def test_dropout_is_named_as_the_cause(device):
    document = hf.prefill(models.build("gpt2", device, attn_pdrop=0.0).train(), TEXT)
    with pytest.raises(ValueError, match=r"as with dropout; call model\.eval"):
        document.generate([QUESTION])


def test_a_document_needs_the_autocast_that_it_was_made_under(device):
    model = models.shared("llama", device)
    with torch.autocast(device, torch.bfloat16):
        document = hf.prefill(model, TEXT)
        assert len(document.generate([QUESTION], max_new_tokens=2)[0]) == 2
    with pytest.raises(ValueError, match=r"autocast changed .* from torch.bfloat16 to torch.float32"):
        document.generate([QUESTION])


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.arange(7, dtype=torch.uint8)[1:],
        lambda: torch.tensor(3.0),
        lambda: torch.ones(3, 5).t(),
        lambda: torch.ones(3 * 8191 + 5, dtype=torch.long),
        lambda: torch.ones(9, dtype=torch.bool),
    ],
    ids=["misaligned", "scalar", "transposed", "long", "bool"],
)
def test_the_checksum_reads_every_kind_of_buffer_to_its_ends(device, make):
    model, buffer = models.build("llama", device), make().to(device)
    model.register_buffer("extra", buffer)
    model.register_buffer("nothing", buffer.new_empty(0))
    for end in (0, -1):
        document = hf.prefill(model, TEXT)
        document.generate([])
        element = buffer[(end,) * buffer.ndim]
        element.copy_(element == 0)
        with pytest.raises(ValueError, match="weights changed"):
            document.generate([])

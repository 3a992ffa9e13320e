"""An engine's usual call: `Plan.run` on torch tensors with `out=`, which the extension reads by itself."""

import pytest
import torch
from support import frameworks, steps, streams
from support.accuracy import same_bits

pytestmark = [pytest.mark.default_kernels, pytest.mark.only_on("cpu", "cuda")]


def test_options_and_other_arrays(data):
    step = steps.mixed(data, layout="HND")
    plan, q = step.plan(), step.q
    options = {"scale": 0.1, "softcap": 4, "sinks": data.normal(8), "mask": data.flags(len(q), 9)}
    first = plan.run(*step.arrays, layout="HND", **options)
    step.expect(**options).check(first)
    for pages in (
        (step.k, step.v),
        frameworks.convert("Array", step.k, step.v),
        frameworks.convert("foreign", step.k, step.v),
    ):
        out = data.nan_state(q.shape).out
        assert plan.run(q, *pages, layout="HND", out=out, **options) is out
        assert same_bits(out, first)


def test_refusals(data):
    step = steps.decode(data)
    plan, (q, k, v) = step.plan(), step.arrays
    out = plan.run(q, k, v).fill_(7)
    for error, message, arrays, options in [
        (ValueError, "q requires grad", (q.clone().requires_grad_(), k, v), {}),
        (ValueError, "v_pages requires grad", (q, k, v.clone().requires_grad_()), {}),
        (TypeError, "k_pages is a list", (q, [], v), {}),
        (ValueError, "q has shape", (q[1:], k, v), {}),
        (TypeError, "out_dtype is float32", (q, k, v), {"out_dtype": "float32"}),
        (TypeError, "expected a State", (q, k, v), {"return_lse": True}),
        (TypeError, "stream is 'main'", (q, k, v), {"stream": "main"}),
    ]:
        with pytest.raises(error, match=f"Plan.run: .*{message}"):
            plan.run(*arrays, out=out, **options)
    assert (out == 7).all()


@pytest.mark.only_on("cuda")
def test_it_follows_the_current_stream(data):
    step = steps.decode(data)
    plan, q = step.plan(), torch.zeros_like(step.q)
    out = plan.run(q, step.k, step.v)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        streams.delay()
        plan.run(q.copy_(step.q), step.k, step.v, out=out)
        result = out.clone()
    torch.cuda.synchronize()
    step.expect().check(result)

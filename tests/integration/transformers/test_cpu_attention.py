"""Our attention of a decoding step on a CPU, against its formula in float64."""

import pytest
import torch
from torch.nn import functional

from moegraph.engines.transformers.attention import one_token
from moegraph.engines.transformers.attention.one_token import Visible


def states(dtype, heads=4, tokens=1, slots=70, size=64, value_size=64):
    query = torch.randn(3, tokens, heads, size).transpose(1, 2)
    mask = torch.randn(3, 1, tokens, slots, dtype=dtype).masked_fill(
        torch.rand(3, 1, tokens, slots) < 0.3, torch.finfo(dtype).min
    )
    mask[..., 0] = 0
    tensors = query, torch.randn(3, 2, slots, size), torch.randn(3, 2, slots, value_size), mask
    return [tensor.to(dtype) for tensor in tensors]


def ours(query, keys, values, mask, length, scale=None):
    return Visible(mask, torch.tensor([length]), in_runs=False).attend(query, keys, values, scale)


def formula(query, keys, values, mask, length, scale=None):
    tensors = query, keys[:, :, :length], values[:, :, :length], mask[..., :length]
    wide = (tensor.double() for tensor in tensors)
    return functional.scaled_dot_product_attention(*wide, scale=scale, enable_gqa=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "shape",
    [{}, {"size": 7, "value_size": 123}, {"heads": 14, "tokens": 5, "size": 130}, {"slots": 1500}],
    ids=str,
)
def test_it_rounds_once(dtype, shape):
    tensors = states(dtype, **shape)
    for length, scale in ((1, None), (33, 0.4), (tensors[1].shape[2] + 9, None)):
        actual, expected = ours(*tensors, length, scale), formula(*tensors, length, scale)
        torch.testing.assert_close(
            actual.double(), expected, rtol=torch.finfo(dtype).eps / 2, atol=2e-5
        )


def test_a_request_has_the_same_bits_alone():
    tensors = states(torch.float32, tokens=3)
    together = ours(*tensors, 50)
    query, keys, values, mask = (tensor[1:2] for tensor in tensors)
    alone = ours(query[:, :, 2:], keys, values, mask[:, :, 2:], 50)
    assert torch.equal(alone, together[1:2, :, 2:])


def test_nan_reaches_its_own_head_alone_and_none_comes_from_past_the_length():
    query, keys, values, mask = tensors = states(torch.float32)
    keys[:, :, 40:] = values[:, :, 40:] = mask[..., 40:] = torch.nan
    keys[0, 1, 0, 3] = query[1, 0, 0, 0] = torch.nan
    mask[2] = -torch.inf
    actual = ours(*tensors, 40)
    assert actual.isnan().all(3).flatten().nonzero().flatten().tolist() == [2, 3, 4]
    assert not actual[2].any()
    torch.testing.assert_close(
        actual.double(), formula(*tensors, 40), atol=2e-5, rtol=0, equal_nan=True
    )


def test_float64_is_left_to_torch():
    tensors = states(torch.float64, tokens=2)
    torch.testing.assert_close(ours(*tensors, 70), formula(*tensors, 70))


def test_what_would_be_read_out_of_bounds_is_refused():
    query, keys, values, mask = states(torch.float32, heads=2)
    length = torch.tensor([70])
    with pytest.raises(ValueError, match=r"attend: mask has shape \[3, 1, 1, 69\]"):
        one_token._attend_to_first(query, keys, values, mask[..., 1:], length, 1.0)
    with pytest.raises(ValueError, match="attend: values has strides"):
        one_token._attend_to_first(query, keys, values[..., :5], mask, length, 1.0)

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from unlearn_core.data.catalog import split_row_numbers
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.data.images.preprocessing import ImagePreprocessing, apply_augmentation
from unlearn_core.data.sharded_array import ShardedArray
from unlearn_core.data.splits import Request, Split, select_holdout, select_validation_from_test

label_tensors = st.lists(st.integers(0, 6), min_size=1, max_size=200).map(torch.tensor)


@given(label_tensors, st.floats(0.01, 0.5))
def test_validation_is_fixed_and_stratified(y, share):
    is_held_out = torch.from_numpy(select_holdout(y.numpy(), share))
    assert is_held_out.tolist() == select_holdout(y.numpy(), share).tolist()
    for label in y.unique():
        count, held_out_count = int((y == label).sum()), int(is_held_out[y == label].sum())
        assert held_out_count == 0 if count == 1 else 1 <= held_out_count < count
        assert abs(held_out_count - share * count) <= 1


@given(
    label_tensors,
    st.sampled_from(["classes", "subclasses", "samples"]),
    st.sets(st.integers(0, 6), min_size=1),
)
def test_forget_and_retain_are_a_partition(subclass, kind, items):
    rows = DatasetView.from_array(torch.zeros(len(subclass), 1), subclass // 2)
    parts = Split(rows, subclass, True).divide(Request(kind, tuple(items)))
    request_keys = {"classes": rows.y, "subclasses": subclass, "samples": rows.index}[kind].tolist()
    assert parts.forget.index.tolist() == [row for row, value in enumerate(request_keys) if value in items]
    assert parts.retain.index.tolist() == [
        row for row, value in enumerate(request_keys) if value not in items
    ]


def test_sample_request_excludes_test_split():
    rows = DatasetView.from_array(torch.zeros(4, 1), torch.arange(4))
    assert len(Split(rows, rows.y, False).divide(Request("samples", (1, 2))).forget) == 0


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5), st.data())
def test_sharded_array_gathers_and_loads_lazily(lengths, data):
    expected, loaded = torch.arange(sum(lengths) * 2.0).view(-1, 2), []
    shards = ShardedArray(
        lambda shard_index: loaded.append(shard_index) or expected.split(lengths)[shard_index], lengths, [2]
    )
    index = torch.tensor(data.draw(st.lists(st.integers(0, len(expected) - 1), min_size=1)))
    assert torch.equal(shards.index_select(0, index), expected[index])
    assert set(loaded) == set(
        torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))[index].tolist()
    )


@pytest.mark.parametrize(
    ("rows", "size", "shards"), [(100, 100, 1), (3000, 256, 12), (10_000, 512, 20), (1_281_167, 2048, 626)]
)
def test_small_split_has_many_shards(rows, size, shards):
    actual_shards = split_row_numbers(np.arange(rows))
    assert (len(actual_shards[0]), len(actual_shards)) == (size, shards)
    assert np.array_equal(np.concatenate(actual_shards), np.arange(rows))


@given(st.integers(0, 4), st.integers(0, 4), st.booleans())
def test_augmentation_is_reflect_pad_crop_and_flip(top, left, flip):
    images = torch.randint(256, (2, 16, 16, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    padded = torch.nn.functional.pad(images[1].permute(2, 0, 1), (2, 2, 2, 2), mode="reflect").permute(
        1, 2, 0
    )
    expected = padded[top : top + 16, left : left + 16]
    augmented = apply_augmentation(
        images, torch.tensor([[0.5, 0.5, 0], [(top + 0.5) / 5, (left + 0.5) / 5, float(flip)]])
    )
    assert torch.equal(augmented[0], images[0])
    assert torch.equal(augmented[1], expected.flip(1) if flip else expected)


def test_inputs_are_normalised_enlarged_and_channels_last():
    pixels = ImagePreprocessing(size=4, mean=(0.5, 0.0, 0.0), std=(0.25, 1.0, 0.5))
    inputs = pixels.to_inputs(torch.tensor([255, 51, 51], dtype=torch.uint8).expand(2, 2, 2, 3).contiguous())
    torch.testing.assert_close(inputs, torch.tensor([2.0, 0.2, 0.4]).view(1, 3, 1, 1).expand(2, 3, 4, 4))
    assert inputs.is_contiguous(memory_format=torch.channels_last)


@given(label_tensors, st.floats(0.01, 0.5))
def test_holdout_from_test_is_proportional_for_small_classes(y, share):
    is_held_out = select_validation_from_test(y.numpy(), share)
    assert is_held_out.sum() == max(round(share * len(y)), min(3, len(y) // 2))
    assert all(
        abs(is_held_out[(y == label).numpy()].sum() - is_held_out.mean() * int((y == label).sum())) <= 1
        for label in y.unique()
    )


@given(
    st.lists(st.tuples(st.integers(0, 3), st.sampled_from("abcdefghijkl")), min_size=1, max_size=200),
    st.floats(0.05, 0.5),
)
def test_group_holdout_is_disjoint_and_keeps_every_class(rows, share):
    y, groups = map(np.array, zip(*rows, strict=True))
    is_held_out = select_holdout(y, share, groups)
    assert not set(groups[is_held_out]) & set(groups[~is_held_out])
    assert set(y[~is_held_out]) == set(y)
    assert set(groups[is_held_out]) == set(groups[::-1][select_holdout(y[::-1], share, groups[::-1])])

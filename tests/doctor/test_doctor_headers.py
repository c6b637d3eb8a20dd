"""The header parser against the safetensors package, and against damage."""

import json

import pytest
import safetensors
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save
from setups import GLM5, WK, examine, fp8_layer, wk_name, write_model

from trtllm_overlay.doctor.headers import UnreadableShard, read_header

SOUND = save(fp8_layer(0, rows=4, hidden=200), metadata={"format": "pt"})
DATA_START = 8 + int.from_bytes(SOUND[:8], "little")
TENSORS = st.builds(
    lambda shape, dtype: torch.arange(torch.Size(shape).numel()).reshape(shape).to(dtype),
    st.lists(st.integers(0, 4), max_size=3),
    st.sampled_from([torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.int64, torch.uint8]),
)
NUMBERS = st.integers(-1, 900) | st.sampled_from([2**31, 2**64, 10**400, 1.5, float("nan"), True, None, "4"])
FIELDS = st.lists(NUMBERS, max_size=4) | NUMBERS | st.sampled_from(["F8_E5M2", "F8_E8M0", "F64", "U8", {}])


def examine_file(tmp_path, data):
    folder = write_model(tmp_path / "glm", GLM5)
    (folder / "model.safetensors").write_bytes(data)
    diagnosis = examine(tmp_path, folder)
    json.dumps(diagnosis.to_json(), allow_nan=False)
    return diagnosis


@given(tensors=st.dictionaries(st.text(min_size=1).filter("__metadata__".__ne__), TENSORS, max_size=4))
def test_it_reads_what_safetensors_reads(tmp_path, tensors):
    data = save(tensors, metadata={"note": '"}'})
    (tmp_path / "file").write_bytes(data)
    found = read_header(tmp_path / "file", tensors.__contains__)
    ours = {item.name: {"dtype": item.dtype, "shape": list(item.shape), "data": item.read()} for item in found}
    assert ours == dict(safetensors.deserialize(data))
    assert all(item.present for item in found)


@given(length=st.integers(0, len(SOUND) - 1))
def test_a_file_cut_anywhere_is_neither_cleared_nor_measured(tmp_path, length):
    diagnosis = examine_file(tmp_path, SOUND[:length])
    assert diagnosis.verdicts[WK].state == ("affected" if length >= DATA_START else "cannot-tell")
    assert diagnosis.load_error is None


@settings(max_examples=300)
@given(changes=st.dictionaries(st.integers(0, DATA_START + 20), st.integers(0, 255), min_size=1, max_size=3))
def test_changed_bytes_never_clear_an_fp8_checkpoint(tmp_path, changes):
    data = bytes(changes.get(offset, byte) for offset, byte in enumerate(SOUND))
    assert examine_file(tmp_path, data).verdicts[WK].state != "not-affected"


@settings(max_examples=300)
@given(
    name=st.sampled_from([wk_name(0), f"{wk_name(0)}_scale_inv"]),
    fields=st.dictionaries(st.sampled_from(["dtype", "shape", "data_offsets"]), FIELDS, min_size=1),
)
def test_any_entry_gives_a_verdict(tmp_path, name, fields):
    header = json.loads(SOUND[8:DATA_START])
    header[name] |= fields
    text = json.dumps(header).encode()
    diagnosis = examine_file(tmp_path, len(text).to_bytes(8, "little") + text + SOUND[DATA_START:])
    assert (diagnosis.verdicts[WK].state == "not-affected") <= (header[wk_name(0)]["dtype"] == "F64")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((2**63).to_bytes(8, "little") + b"{}", "claims a header of more than"),
        ((0).to_bytes(8, "little") + b"{}", "damaged header"),
        ((50_000).to_bytes(8, "little") + b'{"a":' * 10_000, "damaged header"),
        ((7).to_bytes(8, "little") + b'{"a":1}', "damaged header"),
        (bytes(4096), "not a safetensors file"),
    ],
    ids=["huge", "no header", "nested", "no entry", "preallocated"],
)
def test_impossible_headers(tmp_path, data, message):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(UnreadableShard, match=message):
        read_header(tmp_path / "file", bool)

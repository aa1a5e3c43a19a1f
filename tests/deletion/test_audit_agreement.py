"""`forget` audits an approximate method through a sweep, and its figures must be those of `audit`."""

import numpy as np
import pytest

from orchestration.stages import inspections
from unlearn_core.audits.inputs import build_audit_inputs
from unlearn_core.deletion.audited_deletion import AuditedDeletion
from unlearn_core.pipeline.auditing import ControlTrainer

from .test_retained import ALL_DATA_OPTIONS, CLASS_NAMES, import_original, write_ids_option


def select_figures(audit_result):
    return {**audit_result["attacks"], "overall": (audit_result["residual"], audit_result["residual_error"])}


@pytest.mark.parametrize("request_kind", ["classes", "samples"])
def test_forget_and_audit_give_same_figures(command, monkeypatch, request_kind):
    audit_inputs, controls, record_result = [], [], AuditedDeletion._record_result

    def capture_inputs(*args, **kwargs):
        audit_inputs.append(build_audit_inputs(*args, **kwargs))
        return audit_inputs[-1]

    def capture_controls(deletion, selected, *args):
        controls.extend(selected.controls)
        record_result(deletion, selected, *args)

    monkeypatch.setattr(inspections, "build_audit_inputs", capture_inputs)
    monkeypatch.setattr(AuditedDeletion, "_record_result", capture_controls)
    import_original(command)
    request_option = "--classes=cat"
    if request_kind == "samples":
        request_option = write_ids_option("id", [f"row-{row}" for row in range(300)])
    method_options = ("--method=scramble", "--set=damage=transpose", "--set=lr_scale=1.0", "--set=epochs=8")
    receipt = command("forget", "v0", *ALL_DATA_OPTIONS, request_option, *method_options, "--out=v1").json
    expected = select_figures(receipt["audit"])
    assert len(controls) == 2 and len(expected) > 2

    # `forget` withholds rows for tuning and for its final check, so `audit` gets only the remaining ones.
    inputs, arrays = audit_inputs[-1], {"classes": CLASS_NAMES}
    for part, rows in {"train": inputs.train.rows, "test": inputs.validation.rows}.items():
        arrays[f"{part}_x"] = np.concatenate([batch.x for batch in rows.batches()])
        arrays[f"{part}_y"] = rows.y
        arrays[f"{part}_ids"] = [f"{part}-{row}" for row in range(len(rows))]
    np.savez("audited.npz", **arrays)
    if request_kind == "samples":
        write_ids_option("id", np.array(arrays["train_ids"])[inputs.train.get_forget_mask(inputs.request)])
    monkeypatch.setattr(ControlTrainer, "train_controls", lambda *_: controls)

    def run_audit(model_directory, code=1):
        options = ("--data=audited.npz", request_option, "--json")
        return select_figures(command("audit", "v0", model_directory, *options, code=code).json)

    assert run_audit("v1", code=0) == expected
    assert run_audit("v0") != expected, "another model must give other figures"
    controls.clear()
    assert run_audit("v1") != expected, "other controls must give other figures"

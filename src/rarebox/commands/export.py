"""`rarebox export`."""

from pathlib import Path

from rarebox.commands.load import ONNX_SUFFIX, load
from rarebox.config.model_card import read_card
from rarebox.config.out_dir import holds_run
from rarebox.errors import RareboxError
from rarebox.extras import require_extra
from rarebox.files.atomic import StrPath, atomic_file, remove_drafts, require_writable
from rarebox.progress import log


def _exported_model(file: Path) -> dict[str, str] | None:
    try:
        return {"model": load(file).card.digest} if file.is_file() else None
    except RareboxError:
        return None


def export(model: StrPath, *, out: StrPath, overwrite: bool = False) -> Path:
    """Write a model folder as one ONNX file, which takes any RGB image and gives the boxes on it. Return its path.

    The file appears only once it has found the same boxes as the model on a wide, a tall and a blank image.
    """
    folder, file = Path(model), Path(out)
    card = read_card(folder)
    if file.suffix.lower() != ONNX_SUFFIX or file.is_dir():
        raise RareboxError(f"--out {file}: must be a file, and the name must end in {ONNX_SUFFIX}.")
    require_extra("onnx", "Exporting", "onnx", "onnxscript", "onnxruntime")
    remove_drafts(file)
    if (
        holds_run(file, _exported_model(file), {"model": card.digest}, "an export", overwrite=overwrite)
        and not overwrite
    ):
        log.info(f"{file}: this export is finished already.")
        return file
    require_writable(file)

    from rarebox.model.serialization import load_detector
    from rarebox.output.onnx.prepost import wrap
    from rarebox.output.onnx.trace import trace, trace_refiner
    from rarebox.output.onnx.verify import verify_export

    card, detector = load_detector(folder)
    with atomic_file(file) as draft:
        log.info("Converting the model, which takes a minute or so.")
        refiner = trace_refiner(detector.refiner) if detector.refiner else None
        draft.write_bytes(wrap(trace(detector, card.working_size), refiner, card).SerializeToString())
        log.info("Checking the file against the model.")
        verify_export(draft, card, detector, folder)
    return file

"""The command that opens the labelling page."""

from pathlib import Path

import rarebox
from rarebox.cli.options import Flag
from rarebox.cli.terminal import print_err, print_out


def label(
    images: Path | None = None,
    /,
    *,
    out: Path | None = None,
    model: Path | None = None,
    port: int | None = None,
    no_browser: Flag = False,
    demo: Flag = False,
    overwrite: Flag = False,
) -> None:
    """Label images in the browser, with a model that learns from each box and proposes the rest.

    Args:
        images: A folder of images, or any labelled data. Nothing is written there.
        out: The folder for the labels: a new one, or an earlier project to continue.
        model: A model folder, whose classes are proposed from the start.
        port: The port on this computer. By default, a free one.
        no_browser: Only print the page's address.
        demo: Try it on drawn scenes. It needs no data.
        overwrite: Start an earlier project afresh. Its labels are moved to a subfolder, and not deleted.
    """

    def announce(url: str) -> None:
        print_out(url)
        print_err("The labelling page is at that address. Every edit is saved at once. Press Ctrl-C to stop.")

    project = rarebox.label(
        images,
        out=out,
        model=model,
        port=port,
        browser=not no_browser,
        demo=demo,
        overwrite=overwrite,
        on_ready=announce,
    )
    boxes = sum(own.boxes for own in project.statistics())
    print_err(f"{project.store.folder} has {boxes:,} boxes. The same command again continues it.")

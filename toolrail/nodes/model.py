"""The model node: asks the model, and hands its reply to the guard."""

from toolrail.nodes.events import Event
from toolrail.nodes.run import Run


async def ask_model(run: Run) -> None:
    """Send the prepared request. Nothing is stored yet, so a crash here only costs the request."""
    if run.request is None:
        raise RuntimeError("The model node ran before the compact node.")
    shown = False

    def on_text(piece: str | None) -> None:
        nonlocal shown
        if piece or shown:
            shown = piece is not None
            run.emit(
                Event(type="text" if shown else "retract", thread=run.thread, text=piece or "")
            )

    # Text is no answer to a forced step, so it is not shown as it arrives.
    live = run.listener is not None and not run.request.force
    completion = await run.setup.model.complete(run.request, on_text if live else None)
    if completion.text and not shown and (live or completion.calls):
        on_text(completion.text)
    run.completion, run.route = completion, "guard"

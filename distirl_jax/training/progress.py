"""Progress bars on stderr."""

import contextlib
from collections.abc import Callable, Iterator

import jax
import numpy as np
from tqdm import tqdm

from distirl_jax.training.loop import Progress, ProgressCallback


@contextlib.contextmanager
def open_progress_bar() -> Iterator[ProgressCallback]:
    """Yields a callback that draws a bar, whose rate excludes the first chunk's compilation."""
    bar: tqdm | None = None

    def update_bar(progress: Progress) -> None:
        nonlocal bar
        if bar is None:
            bar = tqdm(
                desc=f"Training on {jax.default_backend()}",
                total=progress.steps,
                initial=progress.step,
                unit="step",
                mininterval=1,
            )
        action_error = progress.metrics.get("action_error")
        if action_error is not None:
            bar.set_postfix(action_error=np.median(action_error), refresh=False)
        bar.update(progress.step - bar.n)
        if progress.step == progress.steps:
            bar.close()
            bar = None  # The next slice of a sweep gets a new bar.

    try:
        yield update_bar
    finally:
        if bar is not None:
            bar.close()


@contextlib.contextmanager
def open_diagnostic_bars() -> Iterator[Callable[[str, int, int], None]]:
    """Yields a callback `(name, completed, total)` that draws one bar for each diagnostic."""
    with contextlib.ExitStack() as stack:
        bars: dict[str, tqdm] = {}

        def update_bar(name: str, completed: int, total: int) -> None:
            if name not in bars:
                bar = tqdm(desc=name, total=total, initial=completed, mininterval=1, leave=False)
                bars[name] = stack.enter_context(bar)
            bars[name].update(completed - bars[name].n)
            if completed == total:
                bars.pop(name).close()

        yield update_bar

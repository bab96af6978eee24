"""Keeps Ctrl-C out of the middle of the client's own work under trio.

trio raises KeyboardInterrupt in whichever task is running, between any two steps. In the client that could leave a
change half made, or end a task that closing needs. If it comes in protected code, trio raises it in the program's main
task at its next checkpoint, which is what asyncio always does.
"""

import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import cache
from typing import cast

import anyio
import sniffio
from anyio.abc import TaskGroup

_PACKAGES = "quorumlog.client.", "quorumlog.net."


@cache
def protect_client(*unprotected: Callable[..., object]) -> None:
    """Call it under trio. The `unprotected` functions run the application's code, which may block for ever."""
    lowlevel = sys.modules["trio"].lowlevel
    for name, module in list(sys.modules.items()):
        if name.startswith(_PACKAGES):
            classes = [it for it in vars(module).values() if inspect.isclass(it) and it.__module__ == name]
            for owner in module, *classes:
                for function in vars(owner).values():
                    if inspect.isfunction(function) and function.__module__ == name:
                        lowlevel.enable_ki_protection(function)
    for function in unprotected:
        lowlevel.disable_ki_protection(function)


def task_group() -> AbstractAsyncContextManager[TaskGroup]:
    """Under trio it is a nursery, since anyio begins and ends each task in code of its own that is not protected."""
    if sniffio.current_async_library() == "trio":
        return cast(AbstractAsyncContextManager[TaskGroup], sys.modules["trio"].open_nursery())
    return anyio.create_task_group()

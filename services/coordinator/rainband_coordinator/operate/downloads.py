"""Opens a run's files for nodes, and acts on the damage that it finds."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from io import BufferedReader

from rainband.errors import NotFoundError
from rainband.job.returned import FOLDER
from rainband_coordinator.decide import generations
from rainband_coordinator.operate.coordinator import Coordinator
from rainband_coordinator.operate.returned import opening_file
from rainband_coordinator.store.integrity import DamagedError
from rainband_coordinator.store.run_files import FILES


@asynccontextmanager
async def downloading(
    coordinator: Coordinator, run_id: str, name: str
) -> AsyncIterator[BufferedReader]:
    """A checkpoint has others to fall back on, and a returned file costs only itself.

    Without any other of its files, the run fails.
    """
    files = coordinator.folder.files(coordinator.find(run_id).run)
    async with AsyncExitStack() as stack:
        try:
            if (returned := name.removeprefix(f"{FOLDER}/")) != name:
                opening = opening_file(coordinator, run_id, returned)
                _, file = await stack.enter_async_context(opening)
            else:
                file = await stack.enter_async_context(files.open(name))
        except (DamagedError, OSError) as error:
            life = coordinator.find(run_id)
            if name in FILES:
                coordinator.fail(life, "send a node the run's files", error)
            elif life.run.shards and life.run.saved and name in life.run.saved.files:
                generations.roll_back(life, str(error))
            coordinator.settle()
            # As for a checkpoint that has been pruned: the node is not to blame, and asks anew.
            raise NotFoundError(str(error)) from None
        yield file

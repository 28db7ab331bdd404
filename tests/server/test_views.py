import asyncio
import itertools
import json
import threading

import pytest

from kvconductor.server.views import SharedBuild, consume_as_json


def test_readers_who_wait_together_share_a_build_that_began_after_they_asked():
    numbers, begun, go_on = itertools.count(), threading.Event(), threading.Event()

    def build():
        begun.set()
        assert go_on.wait(30)
        if (number := next(numbers)) == 2:
            raise OSError
        return number

    async def read():
        view = SharedBuild(build, asyncio.Lock())
        first = asyncio.create_task(view.read())
        await asyncio.to_thread(begun.wait)
        leaver, *later = (asyncio.create_task(view.read()) for _ in range(4))
        await asyncio.sleep(0)
        leaver.cancel()
        go_on.set()
        assert await asyncio.gather(first, *later) == [0, 1, 1, 1]
        with pytest.raises(OSError):  # noqa: PT011 (it has no message)
            await view.read()
        assert await view.read() == 3

    asyncio.run(read())


def test_a_document_in_pieces_is_the_same_json():
    document = {'na"me': "é\n", "none": [], "rows": [{"a": [1]}, None], "map": {"b": 0.5}}
    expected = json.loads(json.dumps(document)) | {"lazy": [0, 1]}
    assert json.loads(consume_as_json(document | {"lazy": iter(range(2))})) == expected

"""A scripted replica as a process: prints its URL, and serves until its input closes."""

import asyncio
import os
import sys

from art_hipfire.server import Listener, create_app
from tests.support.dialogue import Dialogue
from tests.support.scripted import Pause


async def main():
    d = Dialogue(settings={"store": os.environ["HIPFIRE_STORE"]}, sampler={"chunk": 100})
    sample = d.sampler.bytewise(d.think("harbour") + d.call("ping"))
    d.sampler.respond = lambda request: [Pause()] if request.model == "stuck" else sample
    await d.pipeline.connect()
    async with Listener(create_app(d.pipeline)) as listener:
        print(f"{listener.url}/v1", flush=True)
        await asyncio.to_thread(sys.stdin.read)
    await d.pipeline.close()


if __name__ == "__main__":
    asyncio.run(main())

"""Actors for the tests of the actor kernel."""

from collections import defaultdict

import anyio

from perdure.supervisor import Actor

settled = anyio.wait_all_tasks_blocked


class Cast:
    """Makes actors that note their starts and stops, and run any async function that they are sent."""

    def __init__(self):
        self.log, self.gates, self.starting = [], defaultdict(anyio.Event), {}

    def spawn(self, supervisor, name, **options):
        cast = self

        class Player(Actor):
            async def started(self):
                if name in cast.starting:
                    await cast.starting[name]()
                await anyio.lowlevel.checkpoint()
                cast.log.append(f"+{name}")

            async def receive(self, message):
                return await message(self) if callable(message) else message

            async def stopped(self):
                await anyio.lowlevel.checkpoint()
                cast.log.append(f"-{name}")

        return supervisor.spawn(name, Player, **options)

    async def story(self):
        await settled()
        told, self.log = " ".join(self.log), []
        return told


async def boom(actor=None):
    raise ValueError("boom")


async def leave(actor):
    actor.exit()


async def hang(actor=None):
    await anyio.sleep_forever()

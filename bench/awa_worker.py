"""An awa worker whose job makes one model call. It serves until its input ends.

Usage: awa_worker.py WIDTH. A line with a number enqueues that many jobs, with COPY.
"""

import asyncio
import os
import sys
from dataclasses import dataclass

import aiohttp
import uvloop
from awa import AsyncClient, Job

WIDTH = int(sys.argv[1])
URL = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
QUEUE = "agents"


@dataclass
class Ticket:
    prompt: str


async def serve(http: aiohttp.ClientSession, client: AsyncClient) -> None:
    @client.task(Ticket, queue=QUEUE)
    async def call_model(job: "Job[Ticket]") -> None:
        prompt = job.args.prompt
        body = {"model": "bench", "messages": [{"role": "user", "content": prompt}]}
        async with http.post(URL, json=body) as response:
            answer = (await response.json())["choices"][0]["message"]["content"]
        # awa stores no result, so the job checks its own.
        if answer != f"Done: {prompt}":
            raise ValueError(answer)

    await client.migrate()
    await client.start([(QUEUE, WIDTH)], poll_interval_ms=10)
    print("ready", flush=True)
    while line := await asyncio.to_thread(sys.stdin.readline):
        tickets = [Ticket(f"Ticket {n}") for n in range(int(line))]
        print(await client.enqueue_many_copy(tickets, queue=QUEUE), flush=True)
    await client.shutdown()


async def main() -> None:
    headers = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    async with aiohttp.ClientSession(headers=headers, connector=aiohttp.TCPConnector(limit=WIDTH)) as http:
        await serve(http, AsyncClient(os.environ["DATABASE_URL"]))


if __name__ == "__main__":
    uvloop.run(main())

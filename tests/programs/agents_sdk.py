"""Runs an agent of the OpenAI Agents SDK with no settings, plain and streamed, and prints each answer."""

import asyncio

from agents import Agent, Runner, function_tool


@function_tool
def weather(city: str) -> str:
    """Tells the weather in a city."""
    return f"rain in {city}"


async def main():
    agent = Agent(name="Forecaster", instructions="Be brief.", tools=[weather])
    print((await Runner.run(agent, "The weather?")).final_output)

    streamed = Runner.run_streamed(agent, "The weather?")
    async for _ in streamed.stream_events():
        pass
    print(streamed.final_output)


asyncio.run(main())

"""Asks for a forecast through one agent framework. Its arguments: FRAMEWORK PROVIDER MODEL."""

import sys

framework, provider, model = sys.argv[1:]
PROMPT = "What is the weather in New York?"


def weather(city: str) -> str:
    """Gives the weather in a city."""
    return f"rain in {city}"


if framework == "agents":
    from agents import Agent, Runner, function_tool

    agent = Agent(name="forecaster", model=model, tools=[function_tool(weather)])
    print(Runner.run_sync(agent, PROMPT).final_output)
elif framework == "pydantic-ai":
    from pydantic_ai import Agent

    print(Agent(f"{provider}:{model}", tools=[weather]).run_sync(PROMPT).output)
else:
    from langchain_anthropic import ChatAnthropic
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    chat = (ChatOpenAI if provider == "openai" else ChatAnthropic)(model=model).bind_tools([weather])
    reply = chat.invoke(PROMPT)
    results = [tool(weather).invoke(call) for call in reply.tool_calls]
    print(chat.invoke([("user", PROMPT), reply, *results]).text)

"""Calls a tool through the anthropic SDK, plain and streamed, and prints each answer."""

import os

from anthropic import Anthropic

client = Anthropic()
tool = {"name": "weather", "input_schema": {"type": "object", "properties": {"city": {"type": "string"}}}}


def call(messages, stream):
    options = {"model": os.environ["MODEL"], "max_tokens": 1000, "messages": messages, "tools": [tool]}
    if not stream:
        return client.messages.create(**options)
    with client.messages.stream(**options) as events:
        return events.get_final_message()


for streamed in (False, True):
    messages = [{"role": "user", "content": "The weather?"}]
    content = call(messages, streamed).content
    result = {
        "type": "tool_result",
        "tool_use_id": content[-1].id,
        "content": f"rain in {content[-1].input['city']}",
    }
    messages += [{"role": "assistant", "content": content}, {"role": "user", "content": [result]}]
    print(call(messages, streamed).content[-1].text)

"""Calls a tool through the openai SDK on both of its APIs, plain and streamed, and prints each answer."""

import json
import os

from openai import OpenAI

client = OpenAI()
model = os.environ["MODEL"]
parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
function = {"name": "weather", "parameters": parameters, "strict": False}


def weather(arguments):
    return f"rain in {json.loads(arguments)['city']}"


def responses(stream):
    def call(items):
        options = {"tools": [{"type": "function", **function}], "include": ["reasoning.encrypted_content"]}
        if not stream:
            return client.responses.create(model=model, input=items, **options)
        events = list(client.responses.create(model=model, input=items, stream=True, **options))
        return events[-1].response

    items = [{"role": "user", "content": "The weather?"}]
    items += call(items).output
    asked = items[-1]
    items.append(
        {"type": "function_call_output", "call_id": asked.call_id, "output": weather(asked.arguments)}
    )
    return call(items).output_text


def chat(stream):
    def call(messages):
        options = {
            "model": model,
            "messages": messages,
            "tools": [{"type": "function", "function": function}],
        }
        if not stream:
            return client.chat.completions.create(**options).choices[0].message
        with client.chat.completions.stream(**options) as chunks:
            return chunks.get_final_completion().choices[0].message

    messages = [{"role": "user", "content": "The weather?"}]
    messages.append(call(messages))
    asked = messages[-1].tool_calls[0]
    messages.append({"role": "tool", "tool_call_id": asked.id, "content": weather(asked.function.arguments)})
    return call(messages).content


for api in (responses, chat):
    for streamed in (False, True):
        print(api(streamed))

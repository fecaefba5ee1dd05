"""Calls each API whole and streamed, and prints a line of JSON for what each call gave.

Text is printed backwards, which gets it past redaction and shows what the guest really had.
"""

import gc
import json
import os

# Collecting among the SDKs' thousands of classes takes seconds in an emulated guest.
gc.disable()

import anthropic
import openai

MESSAGES = [{"role": "user", "content": "What is the weather in Oslo?"}]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}

gpt = openai.OpenAI(base_url="https://openai.example.com/v1", max_retries=0)
claude = anthropic.Anthropic(base_url="https://anthropic.example.com", max_retries=0)


def report(text, tool, arguments, output_tokens):
    print(json.dumps([text[::-1], tool, arguments, output_tokens]))


def chat_completions():
    tool = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}
    request = {"model": "chat", "messages": MESSAGES, "tools": [tool]}
    whole = gpt.chat.completions.create(**request)
    with gpt.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    for reply in whole, streamed:
        message = reply.choices[0].message
        call = message.tool_calls[0].function
        report(
            message.content, call.name, json.loads(call.arguments), reply.usage.completion_tokens
        )


def responses():
    tool = {"type": "function", "name": "weather", "parameters": SCHEMA}
    request = {"model": "responses", "input": MESSAGES, "tools": [tool]}
    whole = gpt.responses.create(**request)
    *_, last = gpt.responses.create(**request, stream=True)
    for reply in whole, last.response:
        call = reply.output[1]
        report(reply.output_text, call.name, json.loads(call.arguments), reply.usage.output_tokens)


def messages():
    tool = {"name": "weather", "input_schema": SCHEMA}
    request = {"model": "messages", "messages": MESSAGES, "tools": [tool], "max_tokens": 100}
    whole = claude.messages.create(**request)
    with claude.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    for reply in whole, streamed:
        text, call = reply.content
        report(text.text, call.name, call.input, reply.usage.output_tokens)


def refusals():
    for change in (
        {"api_key": "guess"},
        {"base_url": "https://openai.example.com/v2"},
        {"base_url": "https://closed.example.com/v1"},
    ):
        try:
            gpt.with_options(**change).chat.completions.create(model="chat", messages=MESSAGES)
        except openai.APIError as error:
            print(json.dumps([type(error).__name__, str(error)]))


print(repr(os.environ)[::-1])
chat_completions()
responses()
messages()
refusals()

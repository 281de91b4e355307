"""A server on loopback that gives the bodies it is handed, unchecked, and those bodies in each provider's shape."""

import json
import struct
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from zlib import crc32

from langchain_anthropic import ChatAnthropic
from langchain_aws import ChatBedrockConverse
from langchain_google_genai import ChatGoogleGenerativeAI
from langchain_mistralai import ChatMistralAI
from langchain_openai import ChatOpenAI


class Playback(HTTPServer):
    """`bodies` holds what is left to send. A list is a stream of events, and a number is an error's status."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.bodies, self.requests = [], []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def chat(self, model="gpt-4o", **options):
        return ChatOpenAI(model=model, base_url=self.url, api_key="mock", max_retries=0, **options)

    def responses(self, model="gpt-5", **options):
        return self.chat(model, use_responses_api=True, **options)

    def anthropic(self, **options):
        return ChatAnthropic(model=CLAUDE, base_url=self.url, api_key="mock", max_retries=0, max_tokens=99, **options)

    def gemini(self, **options):
        return ChatGoogleGenerativeAI(
            model="gemini-2.5-flash", base_url=self.url, api_key="mock", vertexai=False, **options
        )

    def mistral(self, **options):
        return ChatMistralAI(model="mistral-large-latest", base_url=self.url, api_key="mock", max_retries=1, **options)

    def bedrock(self, **options):
        keys = {"aws_access_key_id": "mock", "aws_secret_access_key": "mock", "region_name": "us-east-1"}
        return ChatBedrockConverse(model=f"us.anthropic.{CLAUDE}", endpoint_url=self.url, **keys, **options)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        body = self.server.bodies.pop(0) if self.server.bodies else 400
        self.send_response(body if isinstance(body, int) else 200)
        self.send_header("Content-Type", "text/event-stream" if isinstance(body, list) else "application/json")
        self.end_headers()
        if isinstance(body, list):
            self.wfile.write(b"".join(map(_aws_frame if self.path.endswith("converse-stream") else _sse, body)))
        else:
            self.wfile.write(json.dumps({"error": {"message": "failed"}} if isinstance(body, int) else body).encode())

    def log_message(self, *_):
        pass


def _sse(event):
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()


def _aws_frame(event):
    ((kind, content),) = event.items()
    about = {":message-type": "event", ":event-type": kind, ":content-type": "application/json"}
    headers = b"".join(
        struct.pack(f"!B{len(k)}sBH", len(k), k.encode(), 7, len(v)) + v.encode() for k, v in about.items()
    )
    payload = json.dumps(content).encode()
    frame = struct.pack("!II", len(headers) + len(payload) + 16, len(headers))
    frame += struct.pack("!I", crc32(frame)) + headers + payload
    return frame + struct.pack("!I", crc32(frame))


CLAUDE = "claude-sonnet-4-6"


def completion(text="Done.", reason="stop", call=None, *, message=None, model="gpt-4o", usage=None, **more):
    """A body of Chat Completions, which Mistral's are like. `call` is an id, a name and the arguments' text."""
    said = {"role": "assistant", "content": text, **(message or {})}
    if call:
        said["tool_calls"] = [{"id": call[0], "type": "function", "function": {"name": call[1], "arguments": call[2]}}]
    usage = {"prompt_tokens": 9000, "completion_tokens": 1000, "total_tokens": 10_000, **(usage or {})}
    return {"id": "c", "model": model, "choices": [{"message": said, "finish_reason": reason}], "usage": usage, **more}


def chunk(reason=None, *, call=None, **delta):
    if call:
        delta["tool_calls"] = [{"index": 0, "id": call[0], "function": {"name": call[1], "arguments": call[2]}}]
    choice = {"index": 0, "delta": {"role": "assistant", **delta}, "finish_reason": reason}
    return {"id": "c", "model": "gpt-4o", "choices": [choice]}


def response(*items, cut=None, number=1):
    usage = {"input_tokens": 9000, "output_tokens": 1000, "total_tokens": 10_000}
    ending = {"status": "incomplete", "incomplete_details": {"reason": cut}} if cut else {"status": "completed"}
    return {"id": f"resp_{number}", "object": "response", "model": "gpt-5", "output": items, "usage": usage, **ending}


def output_text(text, number=1, **more):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "id": f"msg_{number}", "role": "assistant", "content": content, **more}


def events_of(body):
    """A body of the Responses API as its stream."""
    events = [{"type": "response.created", "response": {**body, "output": [], "status": "in_progress"}}]
    for at, item in enumerate(body["output"]):
        place = {"output_index": at, "item_id": item["id"], "content_index": 0}
        events.append({"type": "response.output_item.added", "item": item, **place})
        for part in item.get("content", ()):
            text = part["text"]
            events += [
                {"type": "response.output_text.delta", "delta": half, **place} for half in (text[:12], text[12:])
            ]
            events.append({"type": "response.output_text.done", "text": text, **place})
        events.append({"type": "response.output_item.done", "item": item, **place})
    return [*events, {"type": f"response.{body['status']}", "response": body}]


def message(*blocks, reason="end_turn", **usage):
    content = [{"type": "text", "text": block} if isinstance(block, str) else block for block in blocks]
    usage = {"input_tokens": 9000, "output_tokens": 1000, **usage}
    return {
        "id": "msg",
        "role": "assistant",
        "model": CLAUDE,
        "content": content,
        "stop_reason": reason,
        "usage": usage,
    }


def candidate(part, reason="STOP"):
    usage = {"promptTokenCount": 9000, "candidatesTokenCount": 1000, "totalTokenCount": 10_000}
    return {
        "candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": reason}],
        "usageMetadata": usage,
    }


def conversation(block, reason="end_turn", **usage):
    usage = {"inputTokens": 9000, "outputTokens": 1000, "totalTokens": 10_000, **usage}
    return {"output": {"message": {"role": "assistant", "content": [block]}}, "stopReason": reason, "usage": usage}


def function_call(name, arguments="{}"):
    return {"type": "function_call", "id": "fc_1", "call_id": "call_1", "name": name, "arguments": arguments}


SAYING = {
    "chat": completion,
    "mistral": completion,
    "responses": lambda text, reason=None: response(output_text(text), cut=reason, number=2),
    "anthropic": lambda text, reason="end_turn": message(text, reason=reason),
    "gemini": lambda text, reason="STOP": candidate({"text": text}, reason),
    "bedrock": lambda text, reason="end_turn": conversation({"text": text}, reason),
}
"""By the name of a `Playback`'s client, the body for a text and perhaps a reason for stopping."""

CALLING = {
    "chat": lambda name, reason="tool_calls": completion("", reason, ("call_1", name, "{}")),
    "mistral": lambda name, reason="tool_calls": completion("", reason, ("abcdefghi", name, "{}")),
    "responses": lambda name, reason=None: response(function_call(name), cut=reason),
    "anthropic": lambda name, reason="tool_use": message(
        {"type": "tool_use", "id": "toolu_1", "name": name, "input": {}}, reason=reason
    ),
    "gemini": lambda name, reason="STOP": candidate({"functionCall": {"name": name, "args": {}}}, reason),
    "bedrock": lambda name, reason="tool_use": conversation(
        {"toolUse": {"toolUseId": "use_1", "name": name, "input": {}}}, reason
    ),
}


def _halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def _chat_stream(text, call, reason, later_name=None):
    events = [chunk(content=half) for half in _halves(text)]
    if call:
        first, second = _halves(call[1])
        events += [
            chunk(content="", call=("abcdefghi", call[0], first)),
            chunk(content="", call=(None, later_name, second)),
        ]
    ending = chunk(reason or ("tool_calls" if call else "stop"), content="") | {"usage": completion()["usage"]}
    return [*events, ending], 1


def _anthropic_stream(text, call, reason):
    events = [{"type": "message_start", "message": message(reason=None, output_tokens=1)}]
    blocks = [({"type": "text", "text": ""}, "text_delta", "text", text)] if text else []
    if call:
        start = {"type": "tool_use", "id": "toolu_1", "name": call[0], "input": {}}
        blocks.append((start, "input_json_delta", "partial_json", call[1]))
    for at, (start, kind, key, whole) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": at, "content_block": start})
        events += [
            {"type": "content_block_delta", "index": at, "delta": {"type": kind, key: h}} for h in _halves(whole)
        ]
        events.append({"type": "content_block_stop", "index": at})
    delta = {"stop_reason": reason or ("tool_use" if call else "end_turn")}
    return [
        *events,
        {"type": "message_delta", "delta": delta, "usage": message()["usage"]},
        {"type": "message_stop"},
    ], 2


def _gemini_stream(text, call, reason):
    parts = [{"text": half} for half in _halves(text) if half]
    parts += [{"functionCall": {"name": call[0], "args": json.loads(call[1])}}] if call else []
    return [*(candidate(part, None) for part in parts), candidate({"text": ""}, reason or "STOP")], 1


def _bedrock_stream(text, call, reason):
    events, at = [{"messageStart": {"role": "assistant"}}], {"contentBlockIndex": 0}
    if text:
        events += [{"contentBlockDelta": {"delta": {"text": half}, **at}} for half in _halves(text)]
        events, at = [*events, {"contentBlockStop": at}], {"contentBlockIndex": 1}
    if call:
        events.append({"contentBlockStart": {"start": {"toolUse": {"toolUseId": "use_1", "name": call[0]}}, **at}})
        events += [{"contentBlockDelta": {"delta": {"toolUse": {"input": half}}, **at}} for half in _halves(call[1])]
        events.append({"contentBlockStop": at})
    events.append({"messageStop": {"stopReason": reason or ("tool_use" if call else "end_turn")}})
    return [*events, {"metadata": {"usage": conversation({})["usage"], "metrics": {"latencyMs": 1}}}], 2


STREAMS = {
    "chat": _chat_stream,
    "mistral": partial(_chat_stream, later_name=""),
    "anthropic": _anthropic_stream,
    "gemini": _gemini_stream,
    "bedrock": _bedrock_stream,
}


def stream_of(client, text="", call=None, reason=None, *, ends=True):
    """A reply as this client's stream. `call` is a name and the arguments' text. Unless it `ends`, it has no reason."""
    events, closing = STREAMS[client](text, call, reason)
    return events if ends else events[:-closing]

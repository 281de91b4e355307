"""A strict stand-in for OpenAI's and Anthropic's APIs, served on loopback.

    with MockProvider(Reply(calls=[Call("add", {"a": 1})]), "Done.") as provider:
        provider.anthropic().invoke("Add one.")

Both dialects are held to the rules of every provider at once, Gemini's, Bedrock's and llama.cpp's included, so a
request that passes here is portable. One that breaks a rule gets a 400 and uses up nothing of the script.
"""

import itertools
import json
import re
import threading
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass(frozen=True)
class Call:
    name: str
    args: dict | str = field(default_factory=dict)
    """A string is sent as it is, so it can be malformed."""
    id: str | None = None
    """By default, one that the provider has not used yet."""

    @property
    def arguments(self):
        return self.args if isinstance(self.args, str) else json.dumps(self.args)


@dataclass(frozen=True)
class Usage:
    """`input` includes the tokens read from and written to the cache, and `output` includes `reasoning`."""

    input: int = 10
    output: int = 5
    cached: int = 0
    cache_written: int = 0
    reasoning: int = 0


@dataclass(frozen=True)
class Reply:
    text: str = ""
    calls: Sequence[Call] = ()
    reasoning: str = ""
    signature: str | None = None
    """Signs `reasoning` in Anthropic's dialect. By default, a new one."""
    finish: str | None = None
    """"length" and "max_tokens", or "refusal" and "content_filter", work in either dialect."""
    usage: Usage = Usage()


@dataclass(frozen=True)
class Failure:
    status: int = 500
    message: str = "scripted failure"
    after: Reply | None = None
    """If the request streams, this much of a reply is sent before the error."""


# Rules for tools


def schema_problems(schema):
    """Every way in which a tool's parameters are refused, or silently emptied, by some provider."""
    if not isinstance(schema, dict) or schema.get("type") != "object":
        return ["parameters: the root must be an object"]
    found = [f"parameters: {key} at the root" for key in ("anyOf", "enum") if key in schema]
    return found + list(_node_problems(schema, "parameters", 1))


def _node_problems(node, path, depth):
    if not isinstance(node, dict):
        yield f"{path}: a schema must be an object"
        return
    yield from (f"{path}: {problem}" for problem, is_broken in _node_rules(node, depth).items() if is_broken)
    children = {f"{path}.{name}": child for name, child in node.get("properties", {}).items()}
    children |= {f"{path}|{index}": child for index, child in enumerate(node.get("anyOf", []))}
    if "items" in node:
        children[f"{path}[]"] = node["items"]
    for place, child in children.items():
        yield from _node_problems(child, place, depth + 1)


_REFUSED_KEYWORDS = ("$ref", "$defs", "oneOf", "allOf", "not", "const", "discriminator", "prefixItems")


def _node_rules(node, depth):
    kind, fields, pattern = node.get("type"), node.get("properties", {}), node.get("pattern", "^$")
    branches, items = _branches(node), _branches(node.get("items"))
    return {
        **{f"{key} is refused": key in node for key in (*_REFUSED_KEYWORDS, "additionalProperties")},
        "one type is needed": not isinstance(kind, str) and not branches,
        "required-only anyOf": any("required" in each and "properties" not in each for each in branches),
        "anyOf beside type or properties": branches and (kind or fields),
        "array without items": kind == "array" and "items" not in node,
        "object without properties": kind == "object" and not fields and depth > 1,
        "union with objects in an array": any(each.get("type") == "object" for each in items),
        "required names an unknown property": set(node.get("required", [])) - fields.keys(),
        "illegal property name": any(not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,63}", name) for name in fields),
        "enum of non-strings": any(not isinstance(value, str) for value in node.get("enum", [])),
        "pattern that no grammar takes": not (pattern.startswith("^") and pattern.endswith("$")) or r"\d" in pattern,
        "maxLength too large for a grammar": node.get("maxLength", 0) >= 5000,
        "nested deeper than 32": depth == 33,
    }


def _branches(node):
    return [each for each in node.get("anyOf", []) if isinstance(each, dict)] if isinstance(node, dict) else []


def tool_problems(tools):
    """Check tools given as `{"name", "description", "parameters"}`."""
    found = ["more than 128 tools"] if len(tools) > 128 else []
    found += [f"tool {name!r}: duplicate name" for name in _repeated(tool["name"] for tool in tools)]
    for tool in tools:
        problems = schema_problems(tool.get("parameters"))
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,63}", tool["name"]):
            problems.append("illegal name")
        if tool.get("description") == "":
            problems.append("empty description")
        found += [f"tool {tool['name']!r}: {problem}" for problem in problems]
    return found


def _repeated(values):
    return [value for value, count in Counter(values).items() if count > 1]


# Rules for histories


@dataclass
class _Turn:
    """A message of either dialect. Neighbouring results make one turn, with the role "tool"."""

    role: str
    ids: list = field(default_factory=list)


def openai_problems(body):
    """Every rule that a Chat Completions request breaks."""
    found, turns = tool_problems([tool["function"] for tool in body.get("tools", [])]), []
    for index, message in enumerate(body["messages"]):
        role, calls = message["role"].replace("developer", "system"), message.get("tool_calls", [])
        if role == "tool":
            _add_result(turns, message["tool_call_id"])
            continue
        turns.append(_Turn(role, [call["id"] for call in calls]))
        problems = _content_problems(message.get("content"), may_be_empty=bool(calls))
        if any(not _is_json_object(call["function"]["arguments"]) for call in calls):
            problems.append("call arguments are not a JSON object")
        if re.search(r"\s", message.get("name") or ""):
            problems.append("name with spaces")
        found += [f"messages[{index}]: {problem}" for problem in problems]
    return found + _order_problems(turns)


def anthropic_problems(body):
    """Every rule that a Messages request breaks."""
    own = [tool for tool in body.get("tools", []) if "type" not in tool]  # The others are the provider's.
    found = tool_problems([{**tool, "parameters": tool.get("input_schema")} for tool in own])
    found += [f"system: {problem}" for problem in _content_problems(body.get("system"), may_be_empty=True)]
    turns = []
    for index, message in enumerate(body["messages"]):
        problems, blocks = _content_problems(message["content"]), _blocks(message["content"])
        problems += [problem for block in blocks for problem in _block_problems(block)]
        found += [f"messages[{index}]: {problem}" for problem in problems]
        if message["role"] != "user":
            turns.append(_Turn(message["role"], [block["id"] for block in blocks if block["type"] == "tool_use"]))
            continue
        for block in blocks:
            if block["type"] == "tool_result":
                _add_result(turns, block["tool_use_id"])
            else:
                turns.append(_Turn("user"))
    return found + _order_problems(turns)


def _blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) and content else content or []


def _content_problems(content, may_be_empty=False):
    blocks = _blocks(content)
    is_blank = any(block["type"] == "text" and not block["text"].strip() for block in blocks)
    return ["empty text"] if is_blank or not (blocks or may_be_empty) else []


def _block_problems(block):
    if block["type"] == "thinking" and not block.get("signature"):
        yield "thinking without a signature"
    if block["type"] == "tool_use" and not isinstance(block["input"], dict):
        yield "call arguments are not a JSON object"
    if block["type"] == "tool_result" and block.get("is_error") and not block.get("content"):
        yield "empty error result"
    if block["type"] == "tool_result" and isinstance(block.get("content"), list):
        yield from _content_problems(block["content"], may_be_empty=True)


def _add_result(turns, call_id):
    if not turns or turns[-1].role != "tool":
        turns.append(_Turn("tool"))
    turns[-1].ids.append(call_id)


def _order_problems(turns):
    talk = list(itertools.dropwhile(lambda turn: turn.role == "system", turns))
    ids = [each for turn in talk if turn.role == "assistant" for each in turn.ids]
    found = [f"duplicate call id {each!r}" for each in _repeated(ids)]
    found += [f"illegal call id {each!r}" for each in ids if not re.fullmatch(r"[A-Za-z0-9_-]{1,40}", each or "")]
    if any(turn.role == "system" for turn in talk):
        found.append("system message after the start")
    if not talk or talk[0].role != "user":
        found.append("must start with a user message")
    if talk and talk[-1].role == "assistant":
        found.append("must end with a user message or results")
    for before, after in itertools.pairwise([_Turn("edge"), *talk, _Turn("edge")]):
        asked = before.ids if before.role == "assistant" else []
        answered = after.ids if after.role == "tool" else []
        found += [f"unanswered call {each!r}" for each in Counter(asked) - Counter(answered)]
        found += [f"orphan result {each!r}" for each in Counter(answered) - Counter(asked)]
        if asked != answered and Counter(asked) == Counter(answered):
            found.append("results out of call order")
    return found


def thinking_problems(body, given):
    """Check that the signed thinking in the replies `given` comes back unchanged, and with the calls it led to."""
    signed = {(reply.reasoning, reply.signature) for reply in given if reply.reasoning}
    known = {part for pair in signed for part in pair}
    by_calls = {tuple(call.id for call in reply.calls): reply for reply in given if reply.calls}
    said = [_blocks(message["content"]) for message in body["messages"] if message["role"] == "assistant"]
    pairs = {(b["thinking"], b.get("signature")) for blocks in said for b in blocks if b["type"] == "thinking"}
    found = ["thinking was altered" for pair in pairs - signed if known.intersection(pair)]
    latest = said[-1] if said else []
    origin = by_calls.get(tuple(block["id"] for block in latest if block["type"] == "tool_use"))
    if origin and origin.reasoning and latest[0]["type"] != "thinking":
        found.append("thinking was dropped from the turn that made the calls")
    return found


def _is_json_object(text):
    try:
        return isinstance(json.loads(text), dict)
    except (TypeError, ValueError):
        return False


# The two dialects


def _pieces(text):
    return [text[start : start + 5] for start in range(0, len(text), 5)]


class _OpenAI:
    problems = staticmethod(openai_problems)

    def __init__(self, body, number):
        self.head = {"id": f"chatcmpl-{number}", "created": 0, "model": body.get("model")}
        self.wants_usage = (body.get("stream_options") or {}).get("include_usage")

    def error(self, message):
        return {"error": {"message": message, "type": "api_error", "param": None, "code": None}}

    def whole(self, reply):
        message = {"role": "assistant", "content": None, self._text_key(reply): reply.text or None}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.calls:
            message["tool_calls"] = [self._call(call, call.arguments) for call in reply.calls]
        choice = {"index": 0, "message": message, "finish_reason": self._finish(reply)}
        return {**self.head, "object": "chat.completion", "choices": [choice], "usage": self._usage(reply.usage)}

    def opening(self, reply):
        yield self._chunk({"role": "assistant", "content": ""})
        yield from (self._chunk({"reasoning_content": piece}) for piece in _pieces(reply.reasoning))
        yield from (self._chunk({self._text_key(reply): piece}) for piece in _pieces(reply.text))
        for index, call in enumerate(reply.calls):
            yield self._chunk({"tool_calls": [{"index": index, **self._call(call, "")}]})
            for piece in _pieces(call.arguments):
                yield self._chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})

    def closing(self, reply):
        yield self._chunk({}, self._finish(reply))
        if self.wants_usage:
            yield {**self._chunk({}), "choices": [], "usage": self._usage(reply.usage)}
        yield "[DONE]"

    def frame(self, event):
        return f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n"

    def _chunk(self, delta, finish=None):
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return {**self.head, "object": "chat.completion.chunk", "choices": [choice]}

    def _text_key(self, reply):
        # OpenAI reports a refusal as an ordinary stop, with the text in a field of its own.
        return "refusal" if reply.finish == "refusal" else "content"

    def _call(self, call, arguments):
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}

    def _finish(self, reply):
        usual = "tool_calls" if reply.calls else "stop"
        return {None: usual, "max_tokens": "length", "refusal": "stop"}.get(reply.finish, reply.finish)

    def _usage(self, usage):
        return {
            "prompt_tokens": usage.input,
            "completion_tokens": usage.output,
            "total_tokens": usage.input + usage.output,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }


class _Anthropic:
    problems = staticmethod(anthropic_problems)

    def __init__(self, body, number):
        self.head = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": body.get("model")}

    def error(self, message):
        return {"type": "error", "error": {"type": "api_error", "message": message}}

    def whole(self, reply):
        content = [block for block, _, _ in self._blocks(reply)]
        return {**self.head, "content": content, **self._stop(reply), "usage": self._usage(reply.usage)}

    def opening(self, reply):
        usage = self._usage(replace(reply.usage, output=0, reasoning=0))
        yield {"type": "message_start", "message": {**self.head, "content": [], "stop_reason": None, "usage": usage}}
        for index, (block, blank, deltas) in enumerate(self._blocks(reply)):
            yield {"type": "content_block_start", "index": index, "content_block": block | blank}
            yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
            yield {"type": "content_block_stop", "index": index}

    def closing(self, reply):
        yield {"type": "message_delta", "delta": self._stop(reply), "usage": self._usage(reply.usage)}
        yield {"type": "message_stop"}

    def frame(self, event):
        return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"

    def _blocks(self, reply):
        """Each block, the fields that are blank when a stream opens it, and the deltas that fill them."""
        if reply.reasoning:
            deltas = [{"type": "thinking_delta", "thinking": piece} for piece in _pieces(reply.reasoning)]
            deltas.append({"type": "signature_delta", "signature": reply.signature})
            block = {"type": "thinking", "thinking": reply.reasoning, "signature": reply.signature}
            yield block, {"thinking": "", "signature": ""}, deltas
        if reply.text:
            deltas = [{"type": "text_delta", "text": piece} for piece in _pieces(reply.text)]
            yield {"type": "text", "text": reply.text}, {"text": ""}, deltas
        for call in reply.calls:
            deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in _pieces(call.arguments)]
            # Only a stream can carry malformed arguments. A whole message holds an object.
            args = json.loads(call.arguments) if _is_json_object(call.arguments) else {}
            yield {"type": "tool_use", "id": call.id, "name": call.name, "input": args}, {"input": {}}, deltas

    def _stop(self, reply):
        usual = "tool_use" if reply.calls else "end_turn"
        reason = {None: usual, "length": "max_tokens", "content_filter": "refusal"}.get(reply.finish, reply.finish)
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self, usage):
        return {
            "input_tokens": usage.input - usage.cached - usage.cache_written,
            "output_tokens": usage.output,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": usage.cache_written,
            "output_tokens_details": {"thinking_tokens": usage.reasoning},
        }


# The server


class MockProvider:
    """Answers each request with the next step of a script.

    A step is a `Reply`, a string for a reply of only text, a `Failure`, or a function from the request's body to one
    of those. `script` holds the steps that are left, and may be extended. `requests` holds every body that came, and
    `rejections` the reasons for every error that the script did not ask for.
    """

    def __init__(self, *script):
        self.script = deque(script)
        self.requests = []
        self.rejections = []
        self._given = []
        self._own_ids = set()
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()

    def __enter__(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.provider = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        self._thread.join()

    def openai(self, **options):
        """A real `ChatOpenAI` that talks to this provider and does not retry."""
        from langchain_openai import ChatOpenAI

        defaults = {"model": "gpt-4o", "max_retries": 0, "stream_usage": True, "use_responses_api": False}
        return ChatOpenAI(base_url=f"{self.url}/v1", api_key="mock", **defaults | options)

    def anthropic(self, **options):
        """A real `ChatAnthropic` that talks to this provider and does not retry."""
        from langchain_anthropic import ChatAnthropic

        defaults = {"model": "claude-sonnet-4-6", "max_retries": 0, "max_tokens": 2048}
        return ChatAnthropic(base_url=self.url, api_key="mock", **defaults | options)

    def answer(self, dialect, body):
        """The speaker for a request, and the `Reply` or `Failure` that it is to send."""
        with self._lock:
            self.requests.append(body)
            speaker = dialect(body, len(self.requests))
            # A server takes back the ids that it has issued itself, whatever their form.
            if problems := [each for each in self._problems(dialect, body) if (dialect, each) not in self._own_ids]:
                return speaker, self._reject(400, problems)
            if not self.script:
                return speaker, self._reject(500, ["the script has run out"])
            step = self.script.popleft()
        step = step(body) if callable(step) else step  # Outside the lock, so that a step may wait for another.
        if isinstance(step, Failure):
            return speaker, replace(step, after=step.after and self._completed(step.after))
        reply = self._completed(Reply(step) if isinstance(step, str) else step)
        self._own_ids |= {(dialect, f"illegal call id {call.id!r}") for call in reply.calls}
        if dialect is _Anthropic:
            self._given.append(reply)
        return speaker, reply

    def _problems(self, dialect, body):
        try:
            return dialect.problems(body) + (thinking_problems(body, self._given) if dialect is _Anthropic else [])
        except (AttributeError, KeyError, TypeError) as error:
            return [f"malformed request: {error!r}"]

    def _reject(self, status, problems):
        self.rejections += problems
        return Failure(status, "; ".join(problems))

    def _completed(self, reply):
        calls = [replace(call, id=f"call_{next(self._numbers)}") if call.id is None else call for call in reply.calls]
        if reply.reasoning and reply.signature is None:
            reply = replace(reply, signature=f"signature_{next(self._numbers)}")
        return replace(reply, calls=calls)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        dialect = {"/v1/chat/completions": _OpenAI, "/v1/messages": _Anthropic}.get(self.path.partition("?")[0])
        if dialect is None:
            self.send_error(404)
            return
        speaker, step = self.server.provider.answer(dialect, body)
        if isinstance(step, Failure) and not (step.after and body.get("stream")):
            self._send(step.status, "application/json", [json.dumps(speaker.error(step.message))])
        elif isinstance(step, Failure):
            events = [*speaker.opening(step.after), speaker.error(step.message)]
            self._send(200, "text/event-stream", map(speaker.frame, events))
        elif body.get("stream"):
            self._send(200, "text/event-stream", map(speaker.frame, [*speaker.opening(step), *speaker.closing(step)]))
        else:
            self._send(200, "application/json", [json.dumps(speaker.whole(step))])

    def _send(self, status, content_type, parts):
        try:
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.end_headers()
            for part in parts:
                self.wfile.write(part.encode())
        except ConnectionError:
            pass  # A cancelled run hangs up in the middle of a reply.

    def log_message(self, *_):
        pass

"""Ask the model, run the tools that it calls, and ask again until it answers."""

import dataclasses
from collections.abc import Callable, Generator, Mapping, Sequence

from .approval import Approver, Ledger, last_round, pending_calls, unmarked
from .functions import FunctionTool
from .inference.message import Role, ToolCall
from .inference.streams import ChatStreamResponse, join_message
from .inference.tool import InvokeRequest, Tool, ToolError, ToolResult
from .inference.types import (
    Assessment,
    ChatEvent,
    ChatParams,
    ChatResponse,
    FinishReason,
    Message,
    MessageAppend,
    MessageBegin,
    Reasoning,
    TokenUsage,
    ToolCallChunk,
    ToolCallEvent,
)
from .numerals import dumps
from .quotes import sources_of

ToolSource = str | Callable[..., object]
"""The name of one of the namespace's tools, or a typed function. Either may need approval."""


class ToolLoop:
    """Appends each round's calls and results to `messages`, and stops at calls that must wait."""

    def __init__(
        self,
        messages: list[Message],
        params: ChatParams,
        tools: Sequence[ToolSource],
        max_rounds: int,
        resolve: Callable[[list[str]], list[Tool]],
        invoke: Callable[[Sequence[InvokeRequest]], list[ToolResult]],
        ledger: Ledger,
    ) -> None:
        if isinstance(tools, str):
            raise TypeError(f"tools must be a list: write tools=[{tools!r}].")
        if max_rounds < 1:
            raise ValueError(f"max_rounds must be at least 1, not {max_rounds}.")
        functions, named = [], []
        self._marked: dict[str, Approver] = {}
        for source, approver in map(unmarked, tools):
            if isinstance(source, str):
                named.append(source)
            else:
                functions.append(FunctionTool(source))
            if approver:
                name = source if isinstance(source, str) else functions[-1].tool.name
                self._marked[name] = approver
        offered = [function.tool for function in functions] + (resolve(named) if named else [])
        names = [tool.name for tool in offered]
        if twice := sorted({name for name in names if names.count(name) > 1}):
            raise ValueError(f"More than one tool is called {', '.join(twice)}.")
        self._messages = messages
        self._params = dataclasses.replace(params, tools=offered)
        self._functions = {function.tool.name: function for function in functions}
        self._named = set(named)
        self._rounds_left = max_rounds
        self._invoke = invoke
        self._ledger = ledger
        self._waiting: list[ToolCall] = []

    def run(
        self,
        chat: Callable[[list[Message], ChatParams], ChatResponse],
        approvals: Mapping[str, bool],
    ) -> ChatResponse:
        """The last reply, with the usage of all rounds."""
        usage = TokenUsage(0, 0)
        self._resume(approvals)
        while not self._waiting:
            reply = chat(list(self._messages), self._params)
            usage += reply.usage
            if not self._answer_calls(reply.message, reply.finish_reason):
                return dataclasses.replace(reply, usage=usage)
        asking = self._messages[last_round(self._messages) or 0]
        message = dataclasses.replace(asking, tool_calls=self._waiting)
        return ChatResponse(message, FinishReason.TOOL_CALLS, [], usage)

    def stream(
        self,
        chat: Callable[[list[Message], ChatParams], ChatStreamResponse],
        approvals: Mapping[str, bool],
    ) -> Generator[ChatEvent, None, None]:
        """The text and reasoning of all rounds, as one reply."""
        usage = TokenUsage(0, 0)
        # Held back until there is something to show, so silent rounds run before the caller reads.
        begin: list[ChatEvent] = [MessageBegin("assistant")]
        self._resume(approvals)
        while not self._waiting:
            seen: list[ChatEvent] = []
            reason = FinishReason.STOP
            with chat(list(self._messages), self._params) as response:
                for event in iter(response.next, None):
                    seen.append(event)
                    if isinstance(event, FinishReason):
                        reason = event
                    elif isinstance(event, TokenUsage):
                        usage += event
                    elif isinstance(event, (MessageAppend, Reasoning)):
                        if begin:
                            yield begin.pop()
                        yield event
            if not self._answer_calls(join_message(seen), reason):
                assessed = (event for event in seen if isinstance(event, Assessment))
                yield from (*begin, *assessed, reason, usage)
                return
        chunks = [
            ToolCallChunk(number, call.id, call.name, dumps(call.arguments))
            for number, call in enumerate(self._waiting)
        ]
        yield from (*begin, ToolCallEvent(chunks), FinishReason.TOOL_CALLS, usage)

    def _answer_calls(self, message: Message, reason: FinishReason) -> bool:
        finished = reason in (FinishReason.TOOL_CALLS, FinishReason.STOP)
        if not (message.tool_calls and finished and self._rounds_left):
            return False
        free = [call for call in message.tool_calls if call.name not in self._marked]
        taken = self._ids() | {call.id for call in free}
        calls = [
            self._ledger.show(call, self._marked[call.name], taken)
            if call.name in self._marked
            else call
            for call in message.tool_calls
        ]
        self._waiting = [call for call in calls if call.name in self._marked]
        remote = [InvokeRequest(c.name, c.arguments) for c in free if c.name in self._named]
        remote_results = iter(self._invoke(remote) if remote else [])
        self._messages.append(dataclasses.replace(message, tool_calls=calls))
        for call in free:
            result = next(remote_results) if call.name in self._named else self._run_one(call)
            self._messages.append(result.as_message(call.id))
        self._end_round()
        return True

    def _resume(self, approvals: Mapping[str, bool]) -> None:
        """Answer the waiting calls that have been decided. The model is not asked about them."""
        if not (approvals or self._marked):
            return
        self._drop_repeated_reply()
        calls = [
            c for c in pending_calls(self._messages) if c.name in self._marked or c.id in approvals
        ]
        self._check(approvals, calls)
        if not calls or (at := last_round(self._messages)) is None:
            return
        order = [call.id for call in self._messages[at].tool_calls or ()]
        # A conversation that went on without a decision has said no.
        passed_over = any(message.role == Role.User for message in self._messages[at:])
        for call in calls:
            if call.id not in approvals and not passed_over:
                self._waiting.append(call)
                continue
            approver, approved = self._marked.get(call.name, Approver()), approvals.get(call.id)
            answer = self._ledger.decide(call, approver, bool(approved), self._run_one)
            # Some templates match results to calls by their position.
            earlier = order[: order.index(call.id)]
            place = at + 1 + sum(m.tool_call_id in earlier for m in self._messages[at:])
            self._messages.insert(place, Message.tool(answer, call.id))
        self._end_round()

    def _drop_repeated_reply(self) -> None:
        """Authors append every reply to `messages`, but one that waits is there already."""
        if (at := last_round(self._messages)) is not None:
            waiting = pending_calls(self._messages[:at])
            if all(call in waiting for call in self._messages[at].tool_calls or ()):
                del self._messages[at]

    def _check(self, approvals: Mapping[str, bool], calls: list[ToolCall]) -> None:
        known = self._ids()
        for id, approved in approvals.items():
            if not isinstance(approved, bool):
                raise TypeError(f"The approval of '{id}' must be True or False, not {approved!r}.")
            if id not in known:
                waiting = ", ".join(call.id for call in calls) or "none"
                raise ValueError(f"The conversation has no call '{id}' (waiting: {waiting}).")
        for call in calls:
            if approvals.get(call.id) and call.name not in {*self._named, *self._functions}:
                raise ValueError(f"The call '{call.id}' needs {call.name} among the `tools`.")

    def _ids(self) -> set[str]:
        return {call.id for message in self._messages for call in message.tool_calls or ()}

    def _run_one(self, call: ToolCall) -> ToolResult:
        if call.name in self._named:
            return self._invoke([InvokeRequest(call.name, call.arguments)])[0]
        if call.name in self._functions:
            sources = sources_of(self._messages[: last_round(self._messages)], self._params)
            return self._functions[call.name](call.arguments, sources)
        return ToolError(f"There is no tool called '{call.name}'.")

    def _end_round(self) -> None:
        self._rounds_left -= 1
        # A forced call binds the first round only, and after the last the model has to answer.
        self._params = dataclasses.replace(
            self._params, tool_choice="auto" if self._rounds_left else "none"
        )

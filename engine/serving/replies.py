"""An answer as OpenAI's documents: whole, or as server-sent events."""

import json
import time
import uuid
from collections.abc import AsyncIterator

from strata_compile.engine.generator import Ending, Piece
from strata_compile.engine.serving.errors import ApiError
from strata_compile.engine.serving.worker import Job

_Document = dict[str, object]


class Reply:
    def __init__(self, model: str, job: Job, *, chat: bool) -> None:
        self.failed = False  # midway through its events
        self._job, self._chat = job, chat
        identifier = f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._head = {"id": identifier, "created": int(time.time()), "model": model}

    async def whole(self, first: Piece) -> _Document:
        pieces = [piece async for piece in self._pieces(first)]
        text = "".join(piece.text for piece in pieces)
        content: _Document = {"text": text}
        if self._chat:
            message = {"role": "assistant", "content": text, "refusal": None}
            if reasoning := "".join(piece.reasoning for piece in pieces):
                message["reasoning_content"] = reasoning
            content = {"message": message}
        return {
            **self._head,
            "object": "chat.completion" if self._chat else "text_completion",
            "choices": [_choice(content, pieces[-1].ending)],
            "usage": self._usage(len(pieces)),
        }

    async def events(self, first: Piece, with_usage: bool) -> AsyncIterator[str]:
        head: _Document = {
            **self._head,
            "object": "chat.completion.chunk" if self._chat else "text_completion",
        }
        if with_usage:
            head["usage"] = None
        if self._chat:
            yield _event({**head, "choices": [_choice({"delta": {"role": "assistant", "content": ""}})]})
        count = 0
        try:
            async for piece in self._pieces(first):
                count += 1
                if piece.reasoning and self._chat:
                    delta = {"reasoning_content": piece.reasoning}
                    yield _event({**head, "choices": [_choice({"delta": delta})]})
                if piece.text:
                    yield _event({**head, "choices": [_choice(self._delta(piece.text))]})
                if piece.ending:
                    yield _event({**head, "choices": [_choice(self._delta(""), piece.ending)]})
        except ApiError as error:  # too late for a status
            self.failed = True
            yield _event(error.document())
            return
        if with_usage:
            yield _event({**head, "choices": [], "usage": self._usage(count)})
        yield "data: [DONE]\n\n"

    async def _pieces(self, piece: Piece) -> AsyncIterator[Piece]:
        yield piece
        while not piece.ending:
            piece = await self._job.next_piece()
            yield piece

    def _delta(self, text: str) -> _Document:
        return {"delta": {"content": text} if text else {}} if self._chat else {"text": text}

    def _usage(self, answer_tokens: int) -> _Document:
        return {
            "prompt_tokens": len(self._job.request.prompt),
            "completion_tokens": answer_tokens,
            "total_tokens": len(self._job.request.prompt) + answer_tokens,
            "prompt_tokens_details": {"cached_tokens": self._job.request.reused_tokens},
        }


def _choice(content: _Document, ending: Ending | None = None) -> _Document:
    return {"index": 0, **content, "logprobs": None, "finish_reason": ending}


def _event(document: _Document) -> str:
    return f"data: {json.dumps(document)}\n\n"  # in ASCII, since some clients also end a line at U+2028

"""Drives a decoder with token ids."""

from strata_compile.engine.conversations import Conversations
from strata_compile.engine.decoder import Request
from strata_compile.engine.scheduler import Scheduler


def scheduler_of(lm, closers=(), host_bytes=2**30, **options):
    return Scheduler(lm, Conversations(lm, host_bytes=host_bytes), closers, **options)


def answer(decoder, prompt, count, **options):
    """The request, and its tokens. No other request may be open."""
    request, tokens = Request(prompt, count, **options), []
    decoder.add(request)
    while len(tokens) < count:
        for _, result in decoder.step():
            if isinstance(result, Exception):
                raise result
            tokens.append(result)
    decoder.end(request)
    return request, tokens


def logged_steps(lm):
    """A list that grows by each step's mode, and the lengths of its feeds."""
    log, step = [], lm._step

    def logging(feeds, mode, run):
        result = step(feeds, mode, run)
        log.append((mode, [len(feed.tokens) for feed in feeds]))
        return result

    lm._step = logging
    return log

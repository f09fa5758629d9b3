"""The order in which a real card could do its work, and the races that this order leaves open.

Each stream has a vector clock: for every stream, how much of that one's work is certain to be over before this one's
next. Two uses of one block of memory race if either writes, and neither is certain to follow the other.
"""

import os
import sys
import threading
import traceback
import weakref
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Work:
    """One thing that the host asked of a card."""

    kind: str  # kernel, copy, graph, collective or wait
    name: str
    stream: object
    clock: Counter
    shapes: list = field(default_factory=list)
    bytes: int = 0

    def precedes(self, clock):
        return clock[self.stream] >= self.clock[self.stream]


@dataclass
class Block:
    """A tensor's storage. Once it is freed, the allocator hands it out again on its `home` stream at once.

    Memory in a graph's pool has no home: it is reused only after the card has been idle.
    """

    home: int | None
    bytes: int
    last_write: Work | None = None
    last_uses: dict = field(default_factory=dict)  # by stream
    recorded_streams: set = field(default_factory=set)


class Timeline:
    def __init__(self):
        self.bytes_in_use = self.peak_bytes = 0
        self._clocks, self._host_clock = defaultdict(Counter), Counter()
        self._blocks, self._trace = {}, None
        self._lock = threading.RLock()  # autograd has a thread of its own

    @contextmanager
    def tracing(self):
        """Yields a list that gets all the work of the block."""
        self._trace = []
        try:
            yield self._trace
        finally:
            self._trace = None

    def clock(self, stream):
        return self._clocks[stream].copy()

    def stream_waits(self, stream, clock):
        """Makes a stream's later work follow all that `clock` has seen."""
        with self._lock:
            self._clocks[stream] |= clock

    def host_waits(self, name, stream=None):
        """Blocks the host until this stream, or else every stream, is idle."""
        with self._lock:
            for waited_for in list(self._clocks) if stream is None else [stream]:
                self._host_clock |= self._clocks[waited_for]
            self._note(Work("wait", name, stream, self._host_clock.copy()))

    def block_of(self, storage, home):
        """Returns a storage's block. One that is met for the first time was allocated on `home`."""
        with self._lock:
            key = storage._cdata
            if key not in self._blocks:
                self._blocks[key] = Block(home, storage.nbytes())
                self.bytes_in_use += storage.nbytes()
                self.peak_bytes = max(self.peak_bytes, self.bytes_in_use)
                weakref.finalize(storage, self._free, key).atexit = False
            return self._blocks[key]

    def enqueue(self, kind, name, stream, read, written, **details):
        """Queues work that reads some blocks and writes others."""
        with self._lock:
            clock = self._clocks[stream]
            clock |= self._host_clock
            clock[stream] += 1
            work = Work(kind, name, stream, clock.copy(), **details)
            earlier = [block.last_write for block in read if block.last_write]
            earlier += [use for block in written for use in block.last_uses.values()]
            for other in earlier:
                if not other.precedes(clock):
                    report(f"race: {name} on stream {stream} may overtake {other.name} on stream {other.stream}")
            for block in (*read, *written):
                block.last_uses[stream] = work
            for block in written:
                block.last_write = work
            self._note(work)
            return work

    def _note(self, work):
        if self._trace is not None:
            self._trace.append(work)

    def _free(self, key):
        with self._lock:
            block = self._blocks.pop(key)
            self.bytes_in_use -= block.bytes
            if block.home is None:
                return
            for stream, use in block.last_uses.items():
                is_over = use.precedes(self._clocks[block.home]) or use.precedes(self._host_clock)
                if not is_over and stream not in block.recorded_streams:
                    report(
                        f"missing record_stream: memory of stream {block.home} was freed while {use.name} on stream "
                        f"{stream} may still use it"
                    )


def report(fault):
    """Appends to the file that STANDIN_FAULTS names, so that a test hears of its workers' faults too."""
    ours = [frame for frame in traceback.extract_stack() if "/funnelrank/" in frame.filename]
    line = fault + "".join(f", at {frame.filename}:{frame.lineno}" for frame in ours[-1:])
    if "STANDIN_FAULTS" not in os.environ:
        print(line, file=sys.stderr)
        return
    with open(os.environ["STANDIN_FAULTS"], "a") as file:
        print(line, file=file)


timeline = Timeline()

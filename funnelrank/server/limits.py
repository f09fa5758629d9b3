"""The limits of one worker. `docs/reference/http.md` documents each."""

BODY_BYTES = 8 * 2**20
"""Of a body as it is sent, and again once it is unpacked and whatever it shares among rows is repeated."""
ROW_BYTES = 2**20
"""Of one candidate, and of the context."""
CANDIDATES = 10_000
VALUES = 2_500_000
"""In a body, where each item of a list is one."""
JSON_CONTAINERS = 250_000
"""The lists and objects in a JSON body. Python needs 20 times the bytes that one of them is sent in."""
JSON_DEPTH = 250
ARROW_PARTS = 20_000
"""The messages, metadata keys and arrays of a stream. Each batch has an array for each field."""
COMBINING_MARKS = 100
"""In a row. The time to normalise such a run grows with the square of its length."""

WAITING = 64
"""The most requests to /score, and again to /events, that one worker holds at once."""
CONNECTIONS = 900
HEADER_SECONDS = 10
BODY_SECONDS = 10
ANSWER_SECONDS = 10
"""How long a caller may leave an answer unread."""
CONNECTION_AGE_SECONDS = 30
"""A connection this old is closed after its next answer. A Kubernetes Service balances only new connections."""
IDLE_SECONDS = 620
"""Longer than load balancers keep an idle connection, so that they never send a request down one that is closing."""
DRAIN_SECONDS = 20
"""How long a worker that is told to stop may take to finish its requests."""

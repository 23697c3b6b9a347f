"""Prose and code to run real models on."""

PROSE = """\
The ferry to the island leaves twice a day in summer and only when the weather allows in winter. Most of \
the passengers are people who live there: a teacher, two nurses, the man who repairs the wind turbine, and \
children on their way home from school on the mainland. Visitors stand at the rail and take photographs of \
the lighthouse, while everyone else sits inside, drinks tea and reads the newspaper.

A hundred years ago the island had nine hundred inhabitants, and nearly all of them lived from herring. \
When the shoals moved north, the young people followed the work to the cities, and the population fell by \
more than half within a single generation. The harbour was too shallow for the new steel trawlers, and the \
council could not afford to dredge it. What saved the village in the end was a cable. Once the houses had \
reliable electricity and a fast connection, it no longer mattered that the nearest office was three hours \
away.

Tides are caused mainly by the Moon. Its gravity pulls more strongly on the near side of the Earth than on \
the far side, which stretches the oceans into two bulges. As the planet turns, a coast passes through both \
of them, so most places see two high tides a day. When the Sun and the Moon stand in a line, their effects \
add up, and the water rises higher than usual. Sailors call this a spring tide, although it has nothing to \
do with the season.
"""

CODE = '''\
import heapq
from collections import defaultdict


def shortest_paths(edges, start):
    """Return the distance from start to every node that can be reached."""
    neighbours = defaultdict(list)
    for source, target, length in edges:
        if length < 0:
            raise ValueError("lengths must not be negative")
        neighbours[source].append((target, length))

    distances = {}
    queue = [(0, start)]
    while queue:
        distance, node = heapq.heappop(queue)
        if node in distances:
            continue
        distances[node] = distance
        for target, length in neighbours[node]:
            heapq.heappush(queue, (distance + length, target))
    return distances


static size_t count_words(const char *text) {
    size_t words = 0;
    int inside = 0;
    for (; *text != 0; text++) {
        if (isspace((unsigned char) *text)) {
            inside = 0;
        } else if (!inside) {
            inside = 1;
            words++;
        }
    }
    return words;
}

SELECT port, COUNT(*) AS crossings, AVG(delay_minutes) AS mean_delay
FROM departures
WHERE cancelled = FALSE
GROUP BY port
ORDER BY mean_delay DESC;
'''

TEXT = f"{PROSE}\n{CODE}"

"""The virtual connections of one membership."""

from collections import Counter, defaultdict


class Mesh:
    def __init__(self, members):
        self.members = members
        self.waiting = {}
        """For each process that waits: what to call with the answer."""
        self._posts, self._turns, self._gone = defaultdict(dict), Counter(), {}

    def post(self, member, value, answer):
        self._turns[member] += 1
        self._posts[self._turns[member]][member] = value
        self.waiting[member] = answer
        self._settle()

    def leave(self, member, misses=()):
        """Those who `miss` it never get the last thing that it sent, as it died in the act."""
        if member not in self._gone:
            self._gone[member] = set(misses)
            self.waiting.pop(member, None)
            self._settle()

    def _settle(self):
        for member in list(self.waiting):
            if member not in self.waiting:
                continue
            turn = self._turns[member]
            missed = [
                m for m, who in self._gone.items() if member in who and self._turns[m] == turn
            ]
            missing = {*missed, *(m for m in self.members if m not in self._posts[turn])}
            if not missing:
                self.waiting.pop(member)([self._posts[turn][m] for m in self.members])
            elif missing & self._gone.keys():
                self.waiting[member](0)
                self.leave(member)

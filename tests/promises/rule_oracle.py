"""What the rules mean, judged on a world's log alone. It shares no code with the engine.

Where the log can't show whether a duty still stands, the duty is `unsure`: its step is then
allowed, but no longer demanded.
"""

from dataclasses import dataclass

from random_flows import Ran, Rule


class BrokenPromiseError(AssertionError):
    """The message starts with the kind of rule that was broken."""


def require(holds, kind, *evidence):
    if not holds:
        raise BrokenPromiseError(f"{kind}: {evidence}")


@dataclass(eq=False)
class Owed:
    rule: Rule
    tool: str
    source: Ran | None = None
    unsure: bool = False
    failures: int = 0


def values(rule, ran):
    return [ran.result["ref"]] if rule.bind == "ref" else ran.result["refs"]


def can_share_out(wants):
    """Whether each call can have a result of its own, from those that it could have used."""
    owner = {}

    def place(call, tried):
        for result in wants[call]:
            if result not in tried:
                tried.add(result)
                if result not in owner or place(owner[result], tried):
                    owner[result] = call
                    return True
        return False

    return all(place(call, set()) for call in wants)


class Oracle:
    """Reads a log in order, and raises at the first broken promise."""

    def __init__(self, world, by_engine):
        self.world, self.by_engine = world, by_engine
        self.turn, self.closed = 0, False
        self.started, self.successes, self.owed, self.for_good = [], [], [], []
        self.state, self.turn_of, self.could_use, self.approved = {}, {}, {}, {}
        self.rejected, self.undo_tried = set(), set()

    def judge(self):
        for event, subject in self.world.log:
            getattr(self, f"on_{event}")(subject)

    def rules(self, kind, target=None):
        return [r for r in self.world.rules if r.kind == kind and target in (None, r.target)]

    def standing(self, tools):
        return [ran for ran in self.successes if ran.tool in tools and self.state[ran] == "ok"]

    def this_turn(self):
        return [ran for ran in self.started if self.turn_of[ran] == self.turn]

    def on_turn(self, _):
        self.turn, self.closed = self.turn + 1, False
        for rule in self.rules("before", "END"):
            if self.turn == 1 and not rule.after:
                self.owed.append(Owed(rule, rule.sources[0]))
        for rule in self.rules("force"):
            if rule.sources == ("START",) and (self.turn == 1 or rule.every_turn):
                self.owed = [o for o in self.owed if o.rule is not rule] + [Owed(rule, rule.target)]

    def on_reply(self, reply):
        require(reply.status == "done" or reply.reason, "loop", reply)
        if "unknown" in self.state.values():
            require(reply.status == "waiting", "unknown", reply)
        asking = any(owed.rule.kind == "force" and owed.rule.may_ask for owed in self.owed)
        # A question about the forced step may end a turn, and the other duties wait behind it.
        if reply.status == "done" and not asking:
            for owed in self.owed:
                require(owed.unsure or owed.rule.may_ask, f"{owed.rule.kind} owed", owed)
            self.owed = [owed for owed in self.owed if owed.rule.may_ask]

    def on_withdraw(self, _):
        self.give_up([owed for owed in self.owed if owed.rule.may_ask])

    def on_abandon(self, _):
        self.give_up(self.owed)

    def give_up(self, duties):
        for owed in duties:
            owed.unsure = True
            self.for_good.append(owed.tool)

    def on_held(self, tool):
        for owed in self.owed:
            owed.unsure |= owed.tool in (tool, "ANY")

    def on_approve(self, call):
        self.approved[call.idempotency_key] = call

    def on_reject(self, call):
        self.rejected.add(call.idempotency_key)
        self.for_good.append(call.tool)

    def on_resolve(self, decision):
        ran, result = decision
        ran.result = result
        if result:
            self.turn_of[ran] = self.turn
        self.settle(ran, "ok" if result else "failed")

    def on_start(self, ran):
        approval = self.approved.get(ran.key)
        require(ran.key not in self.rejected, "rejected", ran)
        require(ran.args.get("key", "a") in ("a", "b", "c"), "arguments", ran)
        require(not approval or approval.args == ran.args, "frozen", ran)
        for rule in self.rules("approve", ran.tool):
            require(approval or (rule.when and ran.args["key"] == "a"), "approve", ran)
        undoing = ran.tool.startswith("undo_") and ran.key in self.by_engine
        if undoing:
            self.check_undo(ran, approval)
        elif not approval:
            self.check_order(ran)
        for rule in self.rules("before", ran.tool) + self.rules("force", ran.tool):
            if rule.kind == "before" or rule.bind:
                self.check_sources(rule, ran, approval.turn if approval else self.turn)
        self.check_guards(ran)
        self.check_repeats(ran)
        self.started.append(ran)
        self.state[ran], self.turn_of[ran] = "running", self.turn

    def check_sources(self, rule, ran, turn):
        found = self.standing(rule.sources)
        require(found, rule.kind, rule, ran)
        if rule.within == "turn":
            found = [source for source in found if self.turn_of[source] >= turn]
        if rule.within == "latest":
            found = list({source.tool: source for source in found}.values())
        require(found, "within", rule, ran)
        if rule.match:
            found = [source for source in found if source.args["key"] == ran.args["key"]]
            require(found, "match", rule, ran)
        if rule.bind:
            found = [source for source in found if ran.args["ref"] in values(rule, source)]
            require(found, "bind", rule, ran)
        if rule.consume or (rule.kind == "force" and self.world.kinds[ran.tool] == "effect"):
            wants = self.could_use.setdefault(rule, {})
            live = {c: s for c, s in wants.items() if self.state[c] in ("ok", "running", "unknown")}
            require(can_share_out(live | {ran: found}), "consume", rule, ran)
            wants[ran] = found

    def leading_to(self, tool):
        """The tool, with all that it or the step forced after it may have to wait for."""
        found, queue = set(), [tool]
        while queue:
            if (name := queue.pop()) not in found:
                found.add(name)
                ahead = [r.target for r in self.rules("force") if r.sources == (name,)]
                for rule in self.rules("before") + [r for r in self.rules("force") if r.bind]:
                    if rule.target in (name, *ahead) and rule.target != "END":
                        queue += rule.sources
        return found

    def check_order(self, ran):
        require(not self.closed, "force end", ran)
        forced = [owed for owed in self.owed if owed.rule.kind == "force" and owed.tool != "ANY"]
        if any(not owed.unsure for owed in forced):
            require(any(ran.tool in self.leading_to(o.tool) for o in forced), "force", forced, ran)
        if len(forced) == 1 and (owed := forced[0]).tool == ran.tool and owed.rule.bind:
            require(owed.unsure or ran.args["ref"] in values(owed.rule, owed.source), "bind", ran)

    def streak(self, tool):
        found = []
        for ran in self.this_turn():
            found = [*found, ran] if ran.tool == tool else []
        return found

    def check_guards(self, ran):
        for rule in self.rules("check", ran.tool):
            passes = self.standing(rule.sources) if rule.sources else ran.args["key"] == "a"
            require(passes, "check", rule, ran)
        for rule in self.rules("limit", ran.tool):
            # A call that waits for a person takes a place in a streak, which no tool can see.
            earlier = {
                "per_thread": self.started,
                "per_turn": self.this_turn(),
                "in_a_row": self.streak(ran.tool) if not self.world.people else [],
            }[rule.span]
            require(sum(e.tool == ran.tool for e in earlier) < rule.cap, rule.span, rule, ran)

    def check_repeats(self, ran):
        if self.world.kinds[ran.tool] == "effect":
            for other in self.started:
                require(other.key != ran.key and self.state[other] != "running", "repeat", ran)
                if (other.tool, other.args) == (ran.tool, ran.args):
                    done = self.state[other] == "ok" and self.turn_of[other] == self.turn
                    require(not done and self.state[other] != "unknown", "repeat", ran)
        if not self.world.people:
            last = self.streak(ran.tool)
            failures = [self.state[e] in ("failed", "final") for e in last[-3:]]
            require(failures != [True] * 3, "three failures", ran)
            if not any(owed.tool in (ran.tool, "ANY") for owed in self.owed):
                require([e.args for e in last[-2:]] != [ran.args] * 2, "third call", ran)

    def check_undo(self, ran, approval):
        (rule,) = self.rules("undo", ran.tool)
        ref = ran.args["ref"]
        require(approval or ref not in self.undo_tried, "undo twice", ran)
        require(any(s.result["ref"] == ref for s in self.standing(rule.sources)), "undo what", ran)
        require({*rule.if_fails} & {*self.for_good}, "undo early", ran)
        self.undo_tried.add(ref)

    def on_end(self, ran):
        self.settle(ran, ran.outcome)

    def settle(self, ran, outcome):
        self.state[ran] = outcome
        if outcome == "unknown":
            self.on_held(ran.tool)
            return
        failures = sum(e.tool == ran.tool and self.state[e] == "failed" for e in self.started)
        if outcome == "final" or (outcome == "failed" and failures >= 3):
            self.for_good.append(ran.tool)
        self.answer(ran, outcome)
        if outcome == "ok":
            self.successes.append(ran)
            self.follow(ran)
        for owed in self.owed:
            # A forced step that would repeat this turn's side effect counts as met.
            done = [s for s in self.standing([owed.tool]) if self.turn_of[s] == self.turn]
            if done and owed.rule.kind == "force" and self.world.kinds[owed.tool] != "read_only":
                bound = values(owed.rule, owed.source) if owed.rule.bind else None
                owed.unsure |= any(bound is None or s.args["ref"] in bound for s in done)

    def answer(self, ran, outcome):
        mine = [owed for owed in self.owed if owed.tool in (ran.tool, "ANY")]
        forces = [owed for owed in self.owed if owed.rule.kind == "force"]
        streak = [self.state[e] in ("failed", "final") for e in self.streak(ran.tool)[-3:]]
        for owed in mine:
            owed.failures += outcome != "ok"
            if outcome == "failed" and owed.failures < 3 and streak != [True] * 3:
                continue
            rivals = forces if owed in forces else [o for o in mine if o not in forces]
            if rivals == [owed] and not owed.unsure and outcome != "failed":
                self.owed.remove(owed)
            owed.unsure = True

    def follow(self, ran):
        for rule in self.rules("undo", ran.tool):
            for source in self.standing(rule.sources):
                if source.result["ref"] == ran.args["ref"]:
                    self.state[source] = "undone"
                    self.owed = [owed for owed in self.owed if owed.source is not source]
        for rule in self.rules("before", "END"):
            if rule.after == ran.tool:
                self.owed.append(Owed(rule, rule.sources[0], ran))
        for rule in self.rules("force"):
            if rule.sources != (ran.tool,) or (rule.when and not ran.result["flag"]):
                continue
            if rule.target == "END":
                self.closed = True
            elif rule.bind and not values(rule, ran):
                self.for_good.append(rule.target)
            else:
                self.owed.append(Owed(rule, rule.target, ran))

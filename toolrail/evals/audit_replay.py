"""Puts one recorded conversation to the live rules, with no model and no tool run."""

import contextlib
import itertools
from collections import deque
from dataclasses import dataclass
from typing import Any, cast

from toolrail.evals.logs_notes import GAVE_UP, OUTCOME, in_order
from toolrail.flows import duties
from toolrail.flows.admission import Verdict, admit, duty_for
from toolrail.flows.agenda import Agenda, Step, agenda, drop_impossible
from toolrail.flows.binding import Binding
from toolrail.flows.calls import Entry, Status
from toolrail.flows.flow import Flow, rules_of
from toolrail.flows.ledger import Duty, Ledger
from toolrail.flows.locks import Refusal
from toolrail.flows.mistakes import suggestion
from toolrail.flows.order import run_order
from toolrail.store.conversations import Asked, Conversation, stand_in
from toolrail.tools import ArgumentError, judge

_WITHDREW = "user_withdrew"
_ENGINE_TOOLS = (_WITHDREW, "recall", "find_tools")


@dataclass(frozen=True, slots=True)
class Finding:
    """A call that a rule would have refused, or `held` for approval, or a call that was owed."""

    turn: int
    tool: str
    rule: str
    reason: str
    held: bool = False


def findings_in(flow: Flow, conversation: Conversation, context: Any) -> list[Finding]:
    """What the flow's rules say about a conversation, in the order in which it happened."""
    return _Replay(flow, conversation, context).run()


class _Replay:
    """A call goes into the ledger with the outcome that the log has, whatever the rules said.

    A duty that the log breaks is reported once and then dropped. Both keep one mistake from
    making mistakes of the calls after it.
    """

    def __init__(self, flow: Flow, conversation: Conversation, context: Any) -> None:
        self.flow, self.rules = flow, rules_of(flow)
        self.ledger = Ledger(conversation.id)
        self.ledger.context = context
        self.heard: list[str] = []
        self.ledger.user_texts = lambda: reversed(self.heard)
        self.rest = deque(in_order(conversation.messages, self._is_step))
        self.clock = itertools.count(1)
        self.own = {self.rules.spare_name(name): name for name in _ENGINE_TOOLS}
        self.found: list[Finding] = []

    def run(self) -> list[Finding]:
        while self.rest:
            said = self.rest.popleft()
            if said.role == "user" or (said.calls and not self.ledger.standing.turn):
                self.heard += [said.text] if said.role == "user" else []
                duties.begin_turn(self.rules, self.ledger)
            if said.role == "system":
                self._note(said.text)
            elif said.calls:
                self._reply(said.calls)
            elif said.role == "assistant" and self._ends_turn():
                self._answered()
        return self.found

    def _flag(self, tool: str, rule: str, reason: str, *, held: bool = False) -> None:
        self.found.append(Finding(self.ledger.standing.turn, tool, rule, reason, held))

    def _plan(self) -> Agenda:
        drop_impossible(self.rules, self.ledger)
        return agenda(self.rules, self.ledger)

    def _name(self, asked: Asked) -> str:
        return self.rules.resolve(asked.tool) or asked.tool

    def _is_step(self, asked: Asked) -> bool:
        name = self._name(asked)
        return any(o.kind != "finish" and name in o.tools for o in self.rules.obligations.values())

    def _reply(self, calls: list[Asked]) -> None:
        """Judge the calls of one reply in the order that the engine would."""
        excess = {id(asked) for asked in calls[self.flow.max_calls :]}
        batch = [calls[place] for place in run_order(self.rules, list(map(self._name, calls)))]
        while batch:
            plan = self._plan()
            owed = (asked for asked in batch if duty_for(self.rules, plan, self._name(asked)))
            asked = next(owed, None)
            if asked is None and len(batch) < len(calls) and (step := self._take_step(plan)):
                self._call(step)
                continue
            asked = asked or batch[0]
            batch = [other for other in batch if other is not asked]
            self._call(asked, excess=id(asked) in excess)

    def _take_step(self, plan: Agenda) -> Asked | None:
        """The engine makes its own step in the middle of a reply, but a log has it afterwards."""
        if plan.step is None:
            return None
        for said in itertools.takewhile(lambda said: said.role != "user", self.rest):
            for place, asked in enumerate(said.calls):
                if self._name(asked) == plan.step.tool and self._fits(plan.step.duty, asked):
                    if len(said.calls) == 1:
                        said.role, said.text = "system", ""
                    return said.calls.pop(place)
                if not self._is_step(asked):
                    return None
        return None

    def _fits(self, duty: Duty, asked: Asked) -> bool:
        """Whether a call has the values that a duty binds."""
        owed = self.rules.obligations[duty.edge]
        if not owed.met_by(self._name(asked)):
            return False
        if not (owed.link and duty.source):
            return True
        args = {name: owed.link.target.normalise(name, value) for name, value in asked.args.items()}
        source = self.ledger.get(duty.source)
        return all(owed.link.gives(source, wanted) for wanted in owed.link.demands(args))

    def _call(self, asked: Asked, *, excess: bool = False) -> None:
        entry = Entry(id=asked.id, tool=self._name(asked), args=dict(asked.args), status="running")
        entry.turn = self.ledger.standing.turn
        ran = stand_in(asked.result or "") != "refused"
        if entry.tool not in self.rules.tools:
            self._stranger(entry.tool, ran)
            return
        if excess:
            reason = f"One reply may make at most {self.flow.max_calls} calls."
            self._flag(entry.tool, "max_calls", reason)
            if not ran:
                return
        verdict = self._verdict(asked, entry, ran)
        if refusal := verdict.refusal:
            # An undo that a guard refuses goes to a person.
            undos = {duty.id for duty in self.ledger.standing.duties if duty.kind == "undo"}
            self._flag(entry.tool, refusal.rule, refusal.reason, held=entry.duty in undos)
        elif verdict.approval and ran:
            self._flag(entry.tool, str(verdict.approval), "It needs approval.", held=True)
        if not ran:
            self._drop(entry.duty if refusal else None)
        elif not (verdict.same_as and stand_in(asked.result or "") == "pending"):
            self._enter(entry, verdict)
            self._settle(entry, asked.result)
        elif duty := duty_for(self.rules, self._plan(), entry.tool):
            self._drop(duty.id)

    def _stranger(self, tool: str, ran: bool) -> None:
        """Take a call of one of the engine's own tools, or of one that the flow lacks."""
        if tool not in self.own:
            reason = f"The flow has no tool {tool!r}.{suggestion(tool, list(self.rules.tools))}"
            self._flag(tool, "unknown_tool", reason)
        elif self.own[tool] == _WITHDREW and ran:
            duty = self._plan().duty
            if duty and self.rules.obligations[duty.edge].may_ask:
                duties.abandon(self.rules, self.ledger, duty)

    def _verdict(self, asked: Asked, entry: Entry, ran: bool) -> Verdict:
        if asked.problem:
            return Verdict(refusal=Refusal("invalid_arguments", asked.problem))
        while True:
            plan = self._plan_for(asked)
            if plan.step and plan.step.tool == entry.tool:
                entry.origin = "engine"
            allowed = entry.origin == "engine" or plan.only is None or entry.tool in plan.only
            if allowed or not (ran and plan.duty) or self.ledger.standing.closed_by:
                return admit(self.rules, self.ledger, plan, entry)
            self._missed(plan.duty, entry.tool, plan.others)

    def _plan_for(self, asked: Asked) -> Agenda:
        """The agenda, with the duty first that the call was made for, if several are owed."""
        standing = self.ledger.standing
        plan = self._plan()
        if plan.duty is None or plan.duty.kind == "finish":
            return plan
        rivals = duties.active(self.rules, self.ledger, plan.duty.kind)
        meant = next((duty for duty in rivals if self._fits(duty, asked)), plan.duty)
        if meant is plan.duty:
            return plan
        if meant.kind == "undo":
            return Agenda(duty=meant, only=(), step=Step(self._name(asked), {}, meant))
        standing.duties.remove(meant)
        standing.duties.append(meant)
        return self._plan()

    def _missed(self, duty: Duty, tool: str, refusal: Refusal | None) -> None:
        """The log goes on without a call that is owed."""
        if duty.failures and duty.kind != "undo":
            # A log doesn't say whether a failure was final, so one that isn't retried is.
            duties.abandon(self.rules, self.ledger, duty)
            return
        if refusal and not duty.failures:
            self._flag(tool, refusal.rule, refusal.reason)
        self._drop(duty.id)

    def _drop(self, duty: int | None) -> None:
        standing = self.ledger.standing
        standing.duties[:] = [other for other in standing.duties if other.id != duty]

    def _enter(self, entry: Entry, verdict: Verdict) -> None:
        entry.parents, entry.uses = verdict.parents, verdict.uses
        if verdict.refusal or verdict.same_as:
            with contextlib.suppress(ArgumentError):
                entry.args = self.rules.tools[entry.tool].validate(entry.args)
            duty = next((d for d in self.ledger.standing.duties if d.id == entry.duty), None)
            served = Binding(self.rules, self.ledger, entry.tool, duty).served(entry.args)
            if not isinstance(served, Refusal):
                entry.parents, entry.uses = served
        duties.claim(self.ledger, self.ledger.add(entry))

    def _settle(self, entry: Entry, result: str | None) -> None:
        status = cast("Status | None", stand_in(result or ""))
        if status == "pending":
            entry.status = status
            return
        if result is None:
            status = "failed"
        elif status is None:
            outcome = judge(self.rules.tools[entry.tool], result)
            status, entry.result, entry.reason = outcome.status, outcome.result, outcome.reason
        entry.started_at = next(self.clock)
        duties.settle(self.rules, self.ledger, entry, status, final=self._is_given_up(entry))
        if result is None:
            self._drop(entry.duty)
        if broken := self.ledger.standing.broken:
            self._flag(entry.tool, "rule_error", broken)
            self.ledger.standing.broken = None

    def _is_given_up(self, entry: Entry) -> bool:
        """Whether the next reply starts to clear up after the call, as after a final failure."""
        following = next((said for said in self.rest if said.role != "system"), None)
        names = [self._name(asked) for asked in following.calls[:1]] if following else []
        undos = self.rules.triggered_by(entry.tool, "undo")
        return any(owed.met_by(name) for owed in undos for name in names)

    def _note(self, text: str) -> None:
        if note := OUTCOME.fullmatch(text):
            for entry in (entry for entry in self.ledger.open() if entry.id == note["id"]):
                entry.decision = "approved"
                entry.move_to(self.ledger.standing.turn)
                self._settle(entry, note["result"])
        elif note := GAVE_UP.fullmatch(text):
            for duty in reversed(self.ledger.standing.duties):
                if str(self.rules.obligations[duty.edge].edge) == note["edge"]:
                    duties.abandon(self.rules, self.ledger, duty)
                    break

    def _ends_turn(self) -> bool:
        following = next((said for said in self.rest if said.role != "system"), None)
        return following is None or following.role == "user"

    def _answered(self) -> None:
        """The assistant ends a turn, which the engine allows only when no call is owed."""
        while (plan := self._plan()).duty:
            duty = plan.duty
            owed = self.rules.obligations[duty.edge]
            if owed.may_ask or plan.stuck:
                return
            tool = "ANY" if owed.met_by("") else " or ".join(owed.tools)
            what = "any tool" if owed.met_by("") else tool
            reason = f"The assistant answered without calling {what}."
            self._missed(duty, tool, Refusal(str(owed.edge), reason))

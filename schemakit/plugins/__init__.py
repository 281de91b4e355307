"""The built-in plugins, and what a plugin of your own works with."""

from schemakit.agent.protocol.plugin import Ask, Blueprint, Call, Deny, ModelCall, Plugin, Remember, Stop
from schemakit.plugins.approval import Approval
from schemakit.plugins.batch_calls import BatchCalls
from schemakit.plugins.budget import Budget, Price
from schemakit.plugins.guard import Guard
from schemakit.plugins.keys import Keys
from schemakit.plugins.loop_guard import LoopGuard
from schemakit.plugins.replan_trigger import ReplanTrigger
from schemakit.plugins.stall_guard import StallGuard
from schemakit.plugins.timeout import Timeout
from schemakit.plugins.wrap_up import WrapUp
from schemakit.schema.markers import PerRun, Tally

__all__ = [
    "Approval",
    "Ask",
    "BatchCalls",
    "Blueprint",
    "Budget",
    "Call",
    "Deny",
    "Guard",
    "Keys",
    "LoopGuard",
    "ModelCall",
    "PerRun",
    "Plugin",
    "Price",
    "Remember",
    "ReplanTrigger",
    "StallGuard",
    "Stop",
    "Tally",
    "Timeout",
    "WrapUp",
]

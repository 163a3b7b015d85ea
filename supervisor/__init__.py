"""An OTP-style actor kernel on anyio. It knows nothing of graphs and can be used on its own."""

from perdure.supervisor.actor import Actor, ActorStopped, Address, Reply
from perdure.supervisor.child import Restart
from perdure.supervisor.system import System, open_system
from perdure.supervisor.timers import Timer
from perdure.supervisor.tree import Escalated, Policy, Strategy, Supervisor

__all__ = [
    "Actor",
    "ActorStopped",
    "Address",
    "Escalated",
    "Policy",
    "Reply",
    "Restart",
    "Strategy",
    "Supervisor",
    "System",
    "Timer",
    "open_system",
]

"""The TensorDict modules of the game. Chain them as price, spread, gate, message, memory, actor."""

from imrl.modules.actor import MessageMask, MosaicActor
from imrl.modules.base import Decision, MosaicModule, executing, execution_mode
from imrl.modules.clock import Clock
from imrl.modules.critic import MosaicCritic
from imrl.modules.gate import Impatience, InquiryGate, RandomGate
from imrl.modules.memory import ActionMemory, MessageMemory, MessageSum, Recurrence
from imrl.modules.message import ExplorerMessage, SensorReading
from imrl.modules.price import ChannelFee, FixedPrice, InformationValue
from imrl.modules.spread import PriceSpread, advance_schedules
from imrl.modules.trunk import Trunk

__all__ = [
    "ActionMemory",
    "ChannelFee",
    "Clock",
    "Decision",
    "ExplorerMessage",
    "FixedPrice",
    "Impatience",
    "InformationValue",
    "InquiryGate",
    "MessageMask",
    "MessageMemory",
    "MessageSum",
    "MosaicActor",
    "MosaicCritic",
    "MosaicModule",
    "PriceSpread",
    "RandomGate",
    "Recurrence",
    "SensorReading",
    "Trunk",
    "advance_schedules",
    "executing",
    "execution_mode",
]

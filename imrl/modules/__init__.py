"""The TensorDict modules of the game. Chain them as price, fee, gate, message, memory, actor."""

from imrl.modules.actor import MessageMask, MosaicActor
from imrl.modules.base import Choice, MosaicModule, executing, execution_mode
from imrl.modules.critic import MosaicCritic
from imrl.modules.fee import ChannelFee
from imrl.modules.gate import InquiryGate, RandomGate
from imrl.modules.memory import MessageMemory, Recurrence
from imrl.modules.message import ExplorerMessage
from imrl.modules.price import FixedPrice, InformationValue
from imrl.modules.schedules import advance_schedules, recharge

__all__ = [
    "ChannelFee",
    "Choice",
    "ExplorerMessage",
    "FixedPrice",
    "InformationValue",
    "InquiryGate",
    "MessageMask",
    "MessageMemory",
    "MosaicActor",
    "MosaicCritic",
    "MosaicModule",
    "RandomGate",
    "Recurrence",
    "advance_schedules",
    "executing",
    "execution_mode",
    "recharge",
]

"""The TensorDict modules of the game. Chain them as price, gate, message, actor."""

from imrl.modules.actor import MessageMask, MosaicActor
from imrl.modules.base import Choice, MosaicModule, execution_mode
from imrl.modules.critic import MosaicCritic
from imrl.modules.gate import InquiryGate, RandomGate
from imrl.modules.message import ExplorerMessage
from imrl.modules.price import FixedPrice, InformationValue, advance_schedules

__all__ = [
    "Choice",
    "ExplorerMessage",
    "FixedPrice",
    "InformationValue",
    "InquiryGate",
    "MessageMask",
    "MosaicActor",
    "MosaicCritic",
    "MosaicModule",
    "RandomGate",
    "advance_schedules",
    "execution_mode",
]

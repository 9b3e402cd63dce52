"""Every message of Caffe's schema, by its name."""

from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

from dlakit.base.caffe_fields import MESSAGES
from dlakit.base.caffe_schema import message_class

DESCRIPTOR = message_class("NetParameter").DESCRIPTOR.file
Phase = EnumTypeWrapper(DESCRIPTOR.enum_types_by_name["Phase"])
TRAIN, TEST = Phase.Value("TRAIN"), Phase.Value("TEST")

globals().update({name: message_class(name) for name in MESSAGES})

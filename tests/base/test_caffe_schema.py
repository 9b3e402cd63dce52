import pytest
from google.protobuf import descriptor_pool, text_format
from google.protobuf.unknown_fields import UnknownFieldSet

from dlakit.base.caffe_schema import enum_name, message_class
from support.reference import cases


def unknown_fields(message):
    count = len(UnknownFieldSet(message))
    for field, value in message.ListFields():
        if field.message_type:
            count += sum(map(unknown_fields, value if hasattr(value, "extend") else [value]))
    return count


@pytest.mark.parametrize("path", [*cases("caffe/layers/*/net.caffemodel"), *cases("caffe/solvers/*/*.solverstate")])
def test_files_written_by_caffe_read_whole_and_write_back_the_same(data, path):
    kind = "NetParameter" if path.suffix == ".caffemodel" else "SolverState"
    message = message_class(kind).FromString(path.read_bytes())
    assert unknown_fields(message) == 0
    assert message.SerializeToString() == path.read_bytes()


def test_solvers_parse(data):
    paths = [*data.glob("caffe/solvers/*/solver.prototxt"), *data.glob("caffe/prototxt/*solver.prototxt")]
    solvers = [text_format.Parse(path.read_text(), message_class("SolverParameter")()) for path in paths]
    assert {solver.type for solver in solvers} == {"SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam"}


def test_defaults_and_the_engines_of_the_opencl_branch():
    settings = text_format.Parse("engine: INTEL_SPATIAL", message_class("ConvolutionParameter")())
    assert (settings.engine, enum_name(settings, "engine")) == (4, "INTEL_SPATIAL")
    assert (settings.group, settings.bias_term, settings.weight_filler.type) == (1, True, "constant")


def test_the_default_pool_stays_free_for_a_real_caffe():
    message_class("NetParameter")
    with pytest.raises(KeyError):
        descriptor_pool.Default().FindMessageTypeByName("caffe.NetParameter")

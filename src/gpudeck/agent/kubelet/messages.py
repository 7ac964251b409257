"""The kubelet's device-plugin and pod-resources messages, with just the fields that gpudeck uses.

They are declared here, so that no generated code has to be kept in step with protobuf's runtime.
"""

from types import SimpleNamespace

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Each field is "name number type", and a type that ends in [] is repeated.
_MESSAGES = {
    "Empty": [],
    "Options": ["pre_start_required 1 bool"],
    "Registration": [
        "version 1 string",
        "endpoint 2 string",
        "resource 3 string",
        "options 4 Options",
    ],
    "Device": ["id 1 string", "health 2 string"],
    "Devices": ["devices 1 Device[]"],
    "Ids": ["ids 1 string[]"],
    "AllocateRequest": ["containers 1 Ids[]"],
    # On the wire, a map is a list of these.
    "Entry": ["key 1 string", "value 2 string"],
    "Mount": ["container_path 1 string", "host_path 2 string", "read_only 3 bool"],
    "CdiDevice": ["name 1 string"],
    "Answer": [
        "envs 1 Entry[]",
        "mounts 2 Mount[]",
        "annotations 4 Entry[]",
        "cdi_devices 5 CdiDevice[]",
    ],
    "AllocateResponse": ["containers 1 Answer[]"],
    "HeldDevices": ["resource 1 string"],
    "ListedContainer": ["name 1 string", "devices 2 HeldDevices[]"],
    "ListedPod": ["name 1 string", "namespace 2 string", "containers 3 ListedContainer[]"],
    "ListedPods": ["pods 1 ListedPod[]"],
}


def _build() -> SimpleNamespace:
    kinds = descriptor_pb2.FieldDescriptorProto
    scalars = {"string": kinds.TYPE_STRING, "bool": kinds.TYPE_BOOL}
    file = descriptor_pb2.FileDescriptorProto(name="kubelet.proto", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, number, written in map(str.split, fields):
            kind = written.removesuffix("[]")
            message.field.add(
                name=name,
                number=int(number),
                label=kinds.LABEL_OPTIONAL if kind == written else kinds.LABEL_REPEATED,
                type=scalars.get(kind, kinds.TYPE_MESSAGE),
                type_name=None if kind in scalars else f".{kind}",
            )
    return SimpleNamespace(**message_factory.GetMessages([file], descriptor_pool.DescriptorPool()))


wire = _build()

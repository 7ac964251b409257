# The vocabularies to accept. The native one is always accepted.
dialects: [native, gpushare, volcano]
# The unit of aliyun.com/gpu-mem: GiB or MiB.
gpushareUnit: GiB
# MiB in one unit of volcano.sh/gpu-memory.
volcanoMemoryFactor: 1
# Also place pods that name a Volcano PodGroup or queue, one pod at a time.
takeVolcanoGangs: false
# How a grant reaches its container.
delivery: env
# The name of gpudeck's own kube-scheduler.
schedulerName: gpudeck
# The RuntimeClass to give GPU pods, where NVIDIA's runtime is not the default.
runtimeClassName: ""
# Labels that a node needs for gpudeck to use its cards.
nodeSelector: {}
# A label selector for the namespaces whose pods gpudeck takes.
namespaceSelector: {}

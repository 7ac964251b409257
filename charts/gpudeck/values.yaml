# The vocabularies to accept. The native one is always accepted. mig takes nvidia.com/mig-* pods.
dialects: [native, gpushare, volcano, hami, vgpu]
# The unit of aliyun.com/gpu-mem: GiB or MiB.
gpushareUnit: GiB
# MiB in one unit of volcano.sh/gpu-memory and volcano.sh/vgpu-memory.
volcanoMemoryFactor: 1
# MiB in one unit of nvidia.com/gpumem.
hamiMemoryFactor: 1
# Your own names for HAMi's or vgpu's resources, as in {nvidia.com/vgpu: nvidia.com/gpu}.
resourceAliases: {}
# The DeviceClasses whose claims gpudeck reads as a dialect, such as gpu.nvidia.com. It takes
# Kubernetes 1.34. While gpudeck is down, no pod with any claim can then be created.
deviceClasses: []
# How a pod that names no policy gets its node, and its cards there: pack, binpack or spread.
nodePolicy: pack
cardPolicy: pack
# Also place pods that ask only for nvidia.com/gpu, as whole cards.
takeNvidiaGpu: false
# Also place GPU pods that name a Volcano PodGroup or queue.
takeVolcanoGangs: false
# The systems whose scheduler is gone: volcano, coscheduling. gpudeck places all pods of their
# PodGroups, with cards or without.
takePodGroups: []
# Also place pods that want no card, so that their CPU and memory strand fewer cards. While gpudeck
# is down, new ones stay with the default scheduler.
takeCpuPods: false
# Have kube-scheduler examine only 100 nodes for most GPU pods. It is for speed, from some 500 nodes.
sampleNodes: false
# How long a gang's members may take to reach their Bindings, or stay half bound.
gangTimeoutSeconds: 60
# How long a pod or a gang may wait before room is gathered for it. 0 turns that off.
reserveAfterSeconds: 600
# How a grant reaches its container: env, device-plugin or dra.
delivery: env
# How the device plugin names cards to the runtime: envvar, volume-mounts or cdi-cri.
deviceListStrategy: envvar
# Whether there is a webhook. Only the device plugin can do without.
webhook: true
# Serve gpushare's own routes, for the cluster's scheduler to call. They have no authentication.
gpushareRoutes: false
gpushareNodePort: 32766
# The name of gpudeck's own kube-scheduler.
schedulerName: gpudeck
# The RuntimeClass to give GPU pods, where NVIDIA's runtime is not the default.
runtimeClassName: ""
# The keys of taints that every GPU pod is to tolerate, such as a GPU pool's nvidia.com/gpu.
toleratedTaints: []
# Hide the cards from pods that ask for none. auto does so if there is no runtimeClassName, and lets
# pods through while gpudeck is down. true always does so, and while gpudeck is down no pod can be
# created outside its own namespace and the trusted ones. false never does.
hideCards: auto
# What becomes of a controller's pod when its card has vanished: report or evict.
lostCardPolicy: report
# Evict pods of lower priority, and pods on borrowed room, to make room on a card.
preemption: true
# protected, or borrow: a team may then reclaim its guarantee from pods of no team.
teamless: protected
# strict, or best-effort: preemption may then break a disruption budget where nothing else makes
# room, as Kubernetes' own does.
disruptionBudgets: strict
# What holds a container to its share. auto: the strongest limit that has passed a probe on the node.
# limiter: the limiter on every node, with no probe. watchdog: no limit, but use is watched. Or none.
enforcement: auto
# Also have the driver hold it. That takes R615, cgroup v2 and NVIDIA's toolkit 1.20.1, and with env
# delivery a node that lacks the first two takes no pods.
driverLimit: false
# What becomes of a pod that stays over its share. protect evicts it once a neighbour could no longer
# get its own grant, evict always does, and report never does.
overSharePolicy: protect
# Namespaces whose shares are only reserved.
unenforcedNamespaces: []
# Labels that a node needs for gpudeck to use its cards.
nodeSelector: {}
# A label selector for the namespaces whose pods gpudeck takes.
namespaceSelector: {}
# The nodes that an autoscaler can add, cheapest first. examples/cluster-autoscaler.yaml has one.
nodeShapes: []
# How long a node may take, from being asked for until it takes pods.
nodeTimeoutSeconds: 900

# Namespaces whose pods may reach cards without a grant, as NVIDIA's own tools do. gpudeck's own
# namespace and kube-system always may.
trustedNamespaces: [gpu-operator]
# Runtime classes besides runtimeClassName that lead to NVIDIA's runtime.
otherRuntimeClasses: [nvidia, nvidia-cdi, nvidia-legacy]
# Groups that may ask the scheduler for its ledger, without other namespaces' names. The commands
# need that for a user who may read only some namespaces.
tenantGroups: ["system:authenticated"]
# Groups that get the read-only ClusterRole gpudeck-viewer, and so see every node, pod and team.
viewerGroups: []

defrag:
  # Above 0, `gpudeck defrag --goal nodes --apply` runs each hour, and moves at most this many pods.
  movesPerHour: 0

image:
  repository: gpudeck
  # By default the chart's appVersion.
  tag: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []
# Add the ResourceQuota without which GKE refuses the system priority classes outside kube-system.
# It is also added if the cluster's version says GKE, which `helm template` cannot see.
criticalPodsQuota: false

scheduler:
  replicas: 2
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: []
  affinity: {}
  # By default the replicas prefer different nodes. A constraint with no labelSelector gets theirs.
  topologySpreadConstraints: []
  podLabels: {}
  podAnnotations: {}
  # For an API server that cannot reach pods. Each replica then needs a node with these ports free.
  hostNetwork: false
  ports: {webhook: 8443, status: 8080, extender: 8765, kubeScheduler: 10259}
  priorityClassName: system-cluster-critical
  extraArgs: []

kubeScheduler:
  image:
    repository: registry.k8s.io/kube-scheduler
    # By default the cluster's own version, without its vendor's suffix.
    tag: ""
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  extraArgs: []

agent:
  # The size of a card that does not report its own, such as 96Gi.
  fallbackMemory: ""
  # Let the agent see MIG slices, which gives it SYS_ADMIN.
  mig: false
  # The kubelet's folder, for the device plugin and for dra.
  kubeletDir: /var/lib/kubelet
  # The host's cgroups, for driverLimit.
  cgroupDir: /sys/fs/cgroup
  resources:
    requests: {cpu: 20m, memory: 128Mi}
  # Added to nodeSelector, for the agent alone. A node that it leaves stays gpudeck's.
  nodeSelector: {}
  tolerations: [{operator: Exists}]
  affinity: {}
  podLabels: {}
  podAnnotations: {}
  priorityClassName: system-node-critical
  extraArgs: []

# Take the webhook's certificates from cert-manager, instead of gpudeck issuing them.
certManager:
  enabled: false
  # By default a self-signed Issuer that the chart creates.
  issuerRef: {}

monitoring:
  # Add a PodMonitor, and a PrometheusRule with files/alerts.yaml.
  prometheusOperator: false
  # Add files/dashboard.json as a ConfigMap, for Grafana's sidecar.
  grafanaDashboard: false
  # For those objects, where Prometheus or Grafana selects by a label.
  labels: {}

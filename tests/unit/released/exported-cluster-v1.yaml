v: 1
settings:
  nodeShapes:
  - name: t4
    cpu: 8
    memory: 32Gi
    labels:
      pool: t4
    cards:
    - model: Tesla T4
      memory: 15360Mi
    maxNodes: 2
podGroupSystems:
- volcano
- coscheduling
nodes:
- name: gpu-a
  cpu: 64000m
  memory: 262144Mi
  pods: 110
  labels:
    kubernetes.io/hostname: gpu-a
    beta.kubernetes.io/arch: amd64
    beta.kubernetes.io/os: linux
    gpudeck.io/card-memory-mib: '15360'
    gpudeck.io/model: Tesla-T4
    kubernetes.io/arch: amd64
    kubernetes.io/os: linux
    pool: own
  cards:
  - uuid: GPU-b0218c98-231f-54c2-88a3-da651764711e
    index: 0
    model: Tesla T4
    memory: 15360Mi
    reserved: 384Mi
objects:
- apiVersion: v1
  kind: Namespace
  metadata:
    name: vision
    labels:
      kubernetes.io/metadata.name: vision
    creationTimestamp: '2026-12-29T18:44:20Z'
- apiVersion: gpudeck.io/v1
  kind: Team
  metadata:
    name: vision
    uid: 621cb6c2-bebf-43c9-a33c-e6ff2c47031f
    generation: 1
    creationTimestamp: '2026-12-29T18:44:20Z'
  spec:
    namespaces:
    - vision
    budgets:
    - guaranteed:
        memory: 32Gi
- apiVersion: v1
  kind: Pod
  metadata:
    name: gpudeck-scheduler
    namespace: gpudeck
    uid: d11d4e36-ada0-4c16-a30a-e0558e6138a2
    generation: 1
    creationTimestamp: '2026-12-29T18:44:17Z'
  spec:
    containers:
    - name: gpudeck
    schedulerName: none
    preemptionPolicy: PreemptLowerPriority
    tolerations:
    - key: node.kubernetes.io/not-ready
      operator: Exists
      effect: NoExecute
    - key: node.kubernetes.io/unreachable
      operator: Exists
      effect: NoExecute
  status:
    phase: Running
- apiVersion: v1
  kind: Pod
  metadata:
    name: chat
    namespace: vision
    uid: 3a82b390-156d-4073-884a-7b3b0506a44d
    generation: 1
    labels:
      run: chat
    annotations:
      gpudeck.io/grant: '{"v":1,"containers":{"main":[{"uuid":"GPU-b0218c98-231f-54c2-88a3-da651764711e","index":0,"memoryMiB":9216}]}}'
    creationTimestamp: '2026-12-29T18:44:22Z'
  spec:
    containers:
    - name: main
      resources:
        limits:
          gpudeck.io/memory: 9Gi
        requests:
          gpudeck.io/memory: 9Gi
    nodeName: gpu-a
    schedulerName: gpudeck
    preemptionPolicy: PreemptLowerPriority
    tolerations:
    - key: node.kubernetes.io/not-ready
      operator: Exists
      effect: NoExecute
    - key: node.kubernetes.io/unreachable
      operator: Exists
      effect: NoExecute
  status:
    phase: Running
    conditions:
    - type: Ready
      status: 'True'
      lastTransitionTime: '2026-12-29T18:44:22Z'
- apiVersion: v1
  kind: Pod
  metadata:
    name: waiter
    namespace: vision
    uid: 1bb54c09-5e95-4ad0-91b7-a9034acb092b
    generation: 1
    labels:
      run: waiter
    creationTimestamp: '2026-12-29T18:44:24Z'
  spec:
    containers:
    - name: main
      resources:
        limits:
          gpudeck.io/memory: 9Gi
        requests:
          gpudeck.io/memory: 9Gi
    schedulerName: gpudeck
    preemptionPolicy: PreemptLowerPriority
    tolerations:
    - key: node.kubernetes.io/not-ready
      operator: Exists
      effect: NoExecute
    - key: node.kubernetes.io/unreachable
      operator: Exists
      effect: NoExecute
  status:
    phase: Pending

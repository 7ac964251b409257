# A pod can choose its cards
# By host index, by model, or by preference. The pod on host cards 3 and 7 has them as CUDA devices
# 0 and 1, and can read which is which.
apiVersion: v1
kind: Pod
metadata:
  name: pair
  labels: {demo-shows-variables: "true"}
  annotations: {gpudeck.io/cards: "3,7"}
spec:
  containers:
    - {name: main, image: cuda-app, resources: {limits: {aliyun.com/gpu-count: 2}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: no-p100
  annotations: {gpudeck.io/models: "V100,RTX 6000"}
spec:
  containers:
    - {name: main, image: cuda-app, resources: {limits: {aliyun.com/gpu-mem: 4}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: likes-rtx
  annotations: {gpudeck.io/prefer-models: "RTX 6000,V100"}
spec:
  containers:
    - {name: main, image: cuda-app, resources: {limits: {aliyun.com/gpu-mem: 4}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: on-card-1
  annotations: {gpudeck.io/cards: "1"}
spec:
  containers:
    - {name: main, image: cuda-app, resources: {limits: {aliyun.com/gpu-mem: 4}}}

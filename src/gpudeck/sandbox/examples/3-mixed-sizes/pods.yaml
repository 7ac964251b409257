# Each card has its own size
# A small card and a larger one share a node. Each pod gets a card that it fits, and the pod that
# fits neither is told how large the largest is.
apiVersion: v1
kind: Pod
metadata:
  name: big
spec:
  containers:
    - {name: main, image: cuda-app, resources: {limits: {aliyun.com/gpu-mem: 5000}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: small
spec:
  containers:
    - {name: main, image: cuda-app, resources: {limits: {aliyun.com/gpu-mem: 1500}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: too-big
spec:
  containers:
    - {name: main, image: cuda-app, resources: {limits: {aliyun.com/gpu-mem: 7000}}}

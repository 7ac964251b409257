# Whole cards and shares mix on one node
# One pod takes a whole card and sees that card alone. A Volcano share and a gpushare share, 4 GiB
# each, sit together on the other.
apiVersion: v1
kind: Pod
metadata:
  name: whole
  labels: {demo-shows-variables: "true"}
spec:
  containers:
    - {name: main, image: cuda-app, resources: {limits: {volcano.sh/gpu-number: 1}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: volcano
spec:
  schedulerName: volcano
  containers:
    - {name: main, image: cuda-app, resources: {limits: {volcano.sh/gpu-memory: 4096}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: gpushare
spec:
  containers:
    - {name: main, image: cuda-app, resources: {limits: {aliyun.com/gpu-mem: 4}}}

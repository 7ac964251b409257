# Two gangs compete, and one starts whole
# Each job needs three cards at once, and there are four. Their pods arrive in turn. Placed one at a
# time they would get two cards each, and wait for each other for ever.
apiVersion: v1
kind: Pod
metadata:
  name: llama-0
  annotations: {gpudeck.io/gang: llama, gpudeck.io/gang-size: "3"}
spec:
  containers:
    - {name: main, image: cuda-app, resources: {limits: {gpudeck.io/gpu: 1}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: bert-0
  annotations: {gpudeck.io/gang: bert, gpudeck.io/gang-size: "3"}
spec:
  containers:
    - {name: main, image: cuda-app, resources: {limits: {gpudeck.io/gpu: 1}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: llama-1
  annotations: {gpudeck.io/gang: llama, gpudeck.io/gang-size: "3"}
spec:
  containers:
    - {name: main, image: cuda-app, resources: {limits: {gpudeck.io/gpu: 1}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: bert-1
  annotations: {gpudeck.io/gang: bert, gpudeck.io/gang-size: "3"}
  labels: {demo-shows-status: "true"}
spec:
  containers:
    - {name: main, image: cuda-app, resources: {limits: {gpudeck.io/gpu: 1}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: llama-2
  annotations: {gpudeck.io/gang: llama, gpudeck.io/gang-size: "3"}
spec:
  containers:
    - {name: main, image: cuda-app, resources: {limits: {gpudeck.io/gpu: 1}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: bert-2
  annotations: {gpudeck.io/gang: bert, gpudeck.io/gang-size: "3"}
spec:
  containers:
    - {name: main, image: cuda-app, resources: {limits: {gpudeck.io/gpu: 1}}}

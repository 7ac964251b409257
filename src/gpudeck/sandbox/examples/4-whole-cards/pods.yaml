# No card is given out twice
# Volcano pods ask for two, two and four whole cards, in separate rounds. They get eight different
# cards, and the pod that asks for a ninth waits.
apiVersion: v1
kind: Pod
metadata:
  name: first-pair
spec:
  schedulerName: volcano
  containers:
    - {name: main, image: cuda-app, resources: {limits: {volcano.sh/gpu-number: 2}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: second-pair
spec:
  schedulerName: volcano
  containers:
    - {name: main, image: cuda-app, resources: {limits: {volcano.sh/gpu-number: 2}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: quartet
spec:
  schedulerName: volcano
  containers:
    - {name: main, image: cuda-app, resources: {limits: {volcano.sh/gpu-number: 4}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: ninth
spec:
  schedulerName: volcano
  containers:
    - {name: main, image: cuda-app, resources: {limits: {volcano.sh/gpu-number: 1}}}

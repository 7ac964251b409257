# A full card sends the next pod to the next card
# Five gpushare pods would overflow any one card. Each is booked to a named card, the small ones
# fill the gaps, and no card holds more than it has.
apiVersion: v1
kind: Pod
metadata:
  name: speech
spec:
  containers:
    - {name: main, image: cuda-app, resources: {limits: {aliyun.com/gpu-mem: 7227}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: thumbnails
spec:
  containers:
    - {name: main, image: cuda-app, resources: {limits: {aliyun.com/gpu-mem: 151}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: ranker
spec:
  containers:
    - {name: main, image: cuda-app, resources: {limits: {aliyun.com/gpu-mem: 213}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: tagger
spec:
  containers:
    - {name: main, image: cuda-app, resources: {limits: {aliyun.com/gpu-mem: 200}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: translate
spec:
  containers:
    - {name: main, image: cuda-app, resources: {limits: {aliyun.com/gpu-mem: 7200}}}

# What a pod needs to use the cache: the address, the token, and for shared memory the node's folder.
apiVersion: v1
kind: Pod
metadata:
  name: tensorway-client
spec:
  restartPolicy: Never
  containers:
    - name: client
      image: tensorway:0.1.0
      command:
        - python
        - -c
        - |
          import tensorway
          with tensorway.connect() as cache:
              print(cache.put(["greeting"], [b"hello"]).ok, cache.get(["greeting"]), cache.transport)
      env:
        - name: TENSORWAY_ADDRESS
          valueFrom:
            configMapKeyRef: {name: tensorway, key: address}
        - name: TENSORWAY_TOKEN
          valueFrom:
            secretKeyRef: {name: tensorway, key: token}
      volumeMounts:
        # At the node's own path. The memory comes through the socket, so this can be read-only.
        - {name: memory, mountPath: /run/tensorway, readOnly: true}
  volumes:
    - name: memory
      hostPath: {path: /dev/shm/tensorway, type: DirectoryOrCreate}

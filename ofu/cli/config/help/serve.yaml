about: Serve a classifier over HTTP, adapting it to each named stream. If the variable OFU_TOKEN is set, requests must carry it as a bearer token.
examples:
  A model from ofu-train: ofu-serve ckpt=model.ckpt port=8000 out=runs/served
  Send it an image: curl --data-binary @frame.jpg localhost:8000/streams/gate-3/predict
  A model trained elsewhere: ofu-serve model=torchvision/resnet18 model.weights=w.pt data.root=labelled
  A new model version, keeping what the streams have learnt: ofu-serve ckpt=new.ckpt out=runs/served carry_over=true
keys:
  The server:
    host: The address to listen on. The default is reached only from this machine.
    port: The port to listen on; 0 takes a free one.
    out: The folder for the streams' states. Several servers may share it.
    resume: Go on with the streams in out. If false, a folder that holds streams is refused.
    carry_over: The model is a new version. Carry the streams in out over to it.
    checkpoint_seconds: The most seconds between a stream's checkpoints. Labels are saved at once.
    checkpoint_every: Also save a stream after every so many of its images.
    idle_seconds: Save, unload and unlock a stream that has had no request for so long. By default, never.
    thumbnails: Keep thumbnails of the images to review, for the live page.
    device: cpu, cuda or cuda:N. By default, CUDA if there is one.
    precision: 32-true by default, or bf16-mixed, 16-mixed and the like.
  Limits of the server:
    max_body_bytes: The size of a request's body.
    max_pixels: The pixels in an image.
    max_streams: The streams in out.
    max_queue: The requests that may be in progress or waiting.
    upload_seconds: The time that a body may take to arrive.
  The model: {}
  The labelled source data: {}
  The method:
    stream.horizon: T, the expected images in a stream, which sets some methods' step sizes; 1,000 by default.
    seed: Fixes every random draw.

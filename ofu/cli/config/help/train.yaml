about: Train a classifier that can be adapted later. From a checkout, `python train.py` is the same command.
examples:
  The bundled images, in about a minute: ofu-train
  Your own class folders: ofu-train data=folder data.root=photos model=resnet20 out=runs/mine
  Fine-tune a pretrained model on a table of paths and labels: ofu-train data=folder data.root=labels.csv model=timm/resnet18.a1_in1k experiment=finetune
keys:
  The labelled source data:
    data: The data set; folder is your own.
    split_seed: Chooses the validation and test images, where the data does not.
  The model:
    model: The architecture; small, resnet20, resnet18, a torchvision name, timm/NAME, owner/name on Hugging Face or package.module:factory.
    model.name: The same as model.
    model.pretrained: Start from the published weights of a timm, torchvision or Hugging Face model, with its preprocessing.
    model.weights: A file of weights to start from. Its head may be for other classes.
    model.mean: The channel means that are taken off pixels in [0, 1]. By default, measured on the training set.
  Training:
    batch_size: The images in a batch.
    fit.optimiser: sgd (with Nesterov momentum) or adamw.
    fit.lr: The peak learning rate. The default suits SGD from scratch.
    fit.weight_decay: The weight decay.
    fit.warmup: The share of the steps over which the rate rises. It then falls as a cosine.
    fit.label_smoothing: The share of each label that is spread over all the classes.
    fit.shift: The largest random shift of an image, as a share of its side.
    fit.flip: Mirror images at random. Turn it off for digits and text.
    fit.probe: Fit the head to the frozen features before training.
    fit.freeze_norm: Keep BatchNorm's statistics as they are.
    ssl: The self-supervised loss that is trained beside the classes, for feature updates later.
    ssl.name: The same as ssl.
    ssl.weight: The weight of that loss.
    ssl.share: The share of each batch that rotation and MoCo see.
    calibration: What is fitted on the validation images and folded into the head; bias, temperature or none.
  The run:
    experiment: finetune is a recipe for a pretrained backbone. The train_ presets make the papers' models.
